// RUN: kina-opt %s -p kina-select-kernels | filecheck %s

// A computed matrix times a column becomes a row times its transpose, and is not stored.
// CHECK-LABEL: @column(
// CHECK-NEXT:    plan.contract <0, 1, 1, 1> in f32 lhs(%x[1, 8]) rhs(%w[8, 4] by [1, 8]) {
// CHECK:         } outputs(%y[1, 4])
// CHECK-NEXT:    func.return
func.func @column(%w: memref<32xbf16>, %x: memref<8xf32>, %y: memref<4xf32>) attributes {plan.parameters = 2} {
  plan.contract <0, 1, 1, 1> in f32 lhs(%w[4, 8]) {
  ^bb0(%half: bf16):
    %wide = arith.extf %half : bf16 to f32
    plan.yield %wide : f32
  } rhs(%x[8, 1]) outputs(%y[4, 1])
  func.return
}

// Large sums that are only narrowed stay inside the kernel, with a batch too.
// CHECK-LABEL: @narrowed(
// CHECK-NEXT:    plan.kernel
// CHECK-NEXT:      %[[SUMS:\w+]] = plan.alloc
// CHECK-NEXT:      plan.contract {{.*}} outputs(%[[SUMS]][2, 256, 256])
// CHECK-NEXT:      plan.nest inputs(%[[SUMS]][2, 256, 256])
func.func @narrowed(%a: memref<32768xf32>, %y: memref<131072xf16>) attributes {plan.parameters = 1} {
  plan.contract <1, 1, 1, 1> in f32 lhs(%a[2, 256, 64]) rhs(%a[2, 64, 256]) outputs(%y[2, 256, 256]) {
  ^bb0(%sum: f32):
    %half = arith.truncf %sum : f32 to f16
    plan.yield %half : f16
  }
  func.return
}

// The epilogue of many tiny products of integers runs once, after them all.
// CHECK-LABEL: @tiny(
// CHECK-NEXT:    %[[SUMS:\w+]] = plan.alloc
// CHECK-NEXT:    plan.contract {{.*}} outputs(%[[SUMS]][100, 3, 3])
// CHECK-NEXT:    plan.kernel
func.func @tiny(%a: memref<900xi32>, %y: memref<900xi32>) attributes {plan.parameters = 1} {
  plan.contract <1, 1, 1, 1> in i32 lhs(%a[100, 3, 3]) rhs(%a[100, 3, 3]) outputs(%y[100, 3, 3]) {
  ^bb0(%sum: i32):
    %squared = arith.muli %sum, %sum : i32
    plan.yield %squared : i32
  }
  func.return
}

// A thin product keeps its epilogue, and its right operand is stored with contiguous rows.
// CHECK-LABEL: @thin(
// CHECK:         plan.nest inputs(%b[10, 6] by [1, 10]) outputs(%[[ROWS:\w+]][10, 6])
// CHECK:         plan.contract {{.*}} rhs(%[[ROWS]][10, 6]) outputs(%y[100, 6]) {
// CHECK:           arith.negf
func.func @thin(%a: memref<1000xf32>, %b: memref<60xf32>, %y: memref<600xf32>) attributes {plan.parameters = 2} {
  plan.contract <0, 1, 1, 1> in f32 lhs(%a[100, 10]) rhs(%b[10, 6] by [1, 10]) outputs(%y[100, 6]) {
  ^bb0(%sum: f32):
    %negated = arith.negf %sum : f32
    plan.yield %negated : f32
  }
  func.return
}
