// RUN: kina-opt %s -p kina-reverse-ad,kina-inline --print-debuginfo | filecheck %s

!s = tensor<f32>
!v = tensor<4xf32>
!h = tensor<2xf32>
!m = tensor<4x4xf32>
!i = tensor<i32>

func.func private @sine(%x: !v) -> !s {
  %y = kina.sin %x : !v loc("model.kina":2:5)
  %total = kina.sum %y over <0> : (!v) -> !s
  func.return %total : !s
}

// Nothing is multiplied by the seed of ones, and the derivative keeps its op's location.
// CHECK-LABEL: @seed_of_ones
// CHECK-NEXT:    %[[G:\w+]] = kina.cos %x {{.*}} loc("model.kina":2:5)
// CHECK-NEXT:    func.return %[[G]]
func.func @seed_of_ones(%x: !v) -> !v {
  %one = kina.full <1.0> : !s
  %y, %g = kina.handle_reverse @sine(%x) wrt <0> seeds(%one : !s) : (!v) -> (!s, !v)
  func.return %g : !v
}

// CHECK-LABEL: @seed_of_zeros
// CHECK-NEXT:    %[[G:\w+]] = kina.full <0.0> : tensor<4xf32>
// CHECK-NEXT:    func.return %[[G]]
func.func @seed_of_zeros(%x: !v) -> !v {
  %zero = kina.full <0.0> : !s
  %y, %g = kina.handle_reverse @sine(%x) wrt <0> seeds(%zero : !s) : (!v) -> (!s, !v)
  func.return %g : !v
}

// CHECK-LABEL: @forward_mode
// CHECK-NEXT:    %[[DERIVATIVE:\w+]] = kina.cos %x
// CHECK-NEXT:    %[[T:\w+]] = kina.mul %t, %[[DERIVATIVE]]
// CHECK-NEXT:    kina.sum %[[T]]
func.func @forward_mode(%x: !v, %t: !v) -> !s {
  %y, %dy = kina.handle_forward @sine(%x) wrt <0> seeds(%t : !v) : (!v) -> (!s, !s)
  func.return %dy : !s
}

func.func private @product(%a: !m, %b: !m) -> !m {
  %y = kina.matmul %a, %b : (!m, !m) -> !m
  func.return %y : !m
}

// CHECK-LABEL: @unused_gradient
// CHECK-NEXT:    %[[BT:\w+]] = kina.transpose %b
// CHECK-NEXT:    kina.matmul %t, %[[BT]]
// CHECK-NOT:     kina.matmul
func.func @unused_gradient(%a: !m, %b: !m, %t: !m) -> !m {
  %0, %1, %2 = kina.handle_reverse @product(%a, %b) wrt <0, 1> seeds(%t : !m) : (!m, !m) -> (!m, !m, !m)
  %y, %da, %db = kina.destructure %0, %1, %2 : (!m, !m, !m) -> (!m, !m, !m)
  func.return %da : !m
}

func.func private @halves(%x: !v) -> (!h, !h) {
  %0 = kina.full <0> : !i
  %2 = kina.full <2> : !i
  %high = kina.slice %x[%2] axis <0> : (!v, !i) -> !h
  %low = kina.slice %x[%0] axis <0> : (!v, !i) -> !h
  func.return %high, %low : !h, !h
}

// CHECK-LABEL: @slices_that_tile
// CHECK-NEXT:    kina.concat %b, %a axis <0>
// CHECK-NEXT:    func.return
func.func @slices_that_tile(%x: !v, %a: !h, %b: !h) -> !v {
  %p, %q, %g = kina.handle_reverse @halves(%x) wrt <0> seeds(%a, %b : !h, !h) : (!v) -> (!h, !h, !v)
  func.return %g : !v
}

func.func private @table_and_row(%x: !m, %at: !i) -> (!m, !v) {
  %ok = kina.check_index %at below <4> : (!i) -> !i
  %row = kina.gather %x[%ok] : (!m, !i) -> !v
  func.return %x, %row : !m, !v
}

// CHECK-LABEL: @gather_adds_into_the_dense_cotangent
// CHECK-NEXT:    %ok = kina.check_index
// CHECK-NEXT:    kina.scatter_add %dense[%ok] + %t
// CHECK-NEXT:    func.return
func.func @gather_adds_into_the_dense_cotangent(%x: !m, %at: !i, %dense: !m, %t: !v) -> !m {
  %p, %q, %g = kina.handle_reverse @table_and_row(%x, %at) wrt <0> seeds(%dense, %t : !m, !v) : (!m, !i) -> (!m, !v, !m)
  func.return %g : !m
}

func.func private @pick(%x: !v, %at: tensor<1xi32>) -> tensor<1xf32> {
  %ok = kina.check_index %at below <4> : (tensor<1xi32>) -> tensor<1xi32>
  %y = kina.take_along_axis %x[%ok] axis <0> : (!v, tensor<1xi32>) -> tensor<1xf32>
  func.return %y : tensor<1xf32>
}

// CHECK-LABEL: @one_pick_is_a_select
// CHECK:         kina.iota
// CHECK:         %[[G:\w+]] = kina.where
// CHECK-NEXT:    func.return %[[G]]
func.func @one_pick_is_a_select(%x: !v, %at: tensor<1xi32>, %t: tensor<1xf32>) -> !v {
  %y, %g = kina.handle_reverse @pick(%x, %at) wrt <0> seeds(%t : tensor<1xf32>) : (!v, tensor<1xi32>) -> (tensor<1xf32>, !v)
  func.return %g : !v
}
