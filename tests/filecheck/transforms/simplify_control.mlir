// RUN: kina-opt %s -p kina-simplify | filecheck %s

!s = tensor<f32>
!v = tensor<3xf32>
!m = tensor<2x3xf32>
!i = tensor<i32>
!b = tensor<i1>

// The second carry feeds only itself and a stack that nothing reads.
// CHECK-LABEL: @dead_parts_of_a_loop
// CHECK-NEXT:    %a = kina.scan(%v, %xs) length <2> carried <1>
// CHECK-NEXT:    ^bb0(%c: tensor<3xf32>, %x: tensor<3xf32>):
// CHECK-NEXT:      %sum = kina.add %c, %x
// CHECK-NEXT:      kina.yield %sum :
func.func @dead_parts_of_a_loop(%v: !v, %xs: !m, %ys: !m) -> !v {
  %a, %b, %stack = kina.scan(%v, %v, %xs, %ys) length <2> carried <2> : (!v, !v, !m, !m) -> (!v, !v, !m) {
  ^bb0(%c: !v, %d: !v, %x: !v, %y: !v):
    %sum = kina.add %c, %x : !v
    %product = kina.mul %d, %y : !v
    kina.yield %sum, %product, %d : !v, !v, !v
  }
  func.return %a : !v
}

// The second carry never changes, so its `exp` is invariant. The view stays beside its user.
// CHECK-LABEL: @invariants
// CHECK-NEXT:    %[[E:\w+]] = kina.exp %s
// CHECK-NEXT:    kina.scan(%v) length <2> carried <1>
// CHECK-NEXT:    ^bb0
// CHECK-NEXT:      kina.broadcast %[[E]]
// CHECK-NEXT:      kina.mul
func.func @invariants(%v: !v, %s: !s) -> !v {
  %a, %b = kina.scan(%v, %s) length <2> carried <2> : (!v, !s) -> (!v, !s) {
  ^bb0(%c: !v, %same: !s):
    %e = kina.exp %same : !s
    %wide = kina.broadcast %e : !s to !v
    %next = kina.mul %c, %wide : !v
    kina.yield %next, %same : !v, !s
  }
  func.return %a : !v
}

// CHECK-LABEL: @an_invariant_is_not_stacked
// CHECK-NEXT:    %[[E:\w+]] = kina.exp %v
// CHECK-NEXT:    %[[ROWS:\w+]] = kina.broadcast %[[E]]
// CHECK-NEXT:    func.return %[[ROWS]]
func.func @an_invariant_is_not_stacked(%v: !v, %xs: !m) -> !m {
  %stack = kina.scan(%xs) length <2> carried <0> : (!m) -> (!m) {
  ^bb0(%x: !v):
    %e = kina.exp %v : !v
    kina.yield %e : !v
  }
  func.return %stack : !m
}

// CHECK-LABEL: @a_loop_without_iterations_checks_nothing
// CHECK-NEXT:    func.return %v
func.func @a_loop_without_iterations_checks_nothing(%v: !v, %table: !m, %at: !i) -> !v {
  %a = kina.scan(%v) length <0> carried <1> : (!v) -> !v {
  ^bb0(%c: !v):
    %ok = kina.check_index %at below <2> : (!i) -> !i
    %row = kina.gather %table[%ok] : (!m, !i) -> !v
    kina.yield %row : !v
  }
  func.return %a : !v
}

// CHECK-LABEL: @a_check_stays_in_its_branch
// CHECK-NEXT:    kina.if %b : (tensor<i1>) -> () {
// CHECK-NEXT:      kina.check_index %at
// CHECK-NEXT:      kina.yield
// CHECK-NEXT:    } else {
// CHECK-NEXT:      kina.yield
// CHECK-NEXT:    }
// CHECK-NEXT:    func.return %v
func.func @a_check_stays_in_its_branch(%v: !v, %at: !i, %b: !b) -> !v {
  %same, %unused = kina.if %b : (!b) -> (!v, !i) {
    %ok = kina.check_index %at below <2> : (!i) -> !i
    kina.yield %v, %ok : !v, !i
  } else {
    kina.yield %v, %at : !v, !i
  }
  func.return %same : !v
}

// CHECK-LABEL: @constant_condition
// CHECK-NEXT:    %[[Y:\w+]] = kina.log %v
// CHECK-NEXT:    func.return %[[Y]]
func.func @constant_condition(%v: !v) -> !v {
  %no = kina.full <0> : !b
  %r = kina.if %no : (!b) -> !v {
    %e = kina.exp %v : !v
    kina.yield %e : !v
  } else {
    %l = kina.log %v : !v
    kina.yield %l : !v
  }
  func.return %r : !v
}
