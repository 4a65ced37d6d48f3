// RUN: kina-opt %s -p kina-elide-copies | filecheck %s

// CHECK-LABEL: @written_in_place(
// CHECK-NEXT:    plan.contract {{.*}} outputs(%y[2, 2] by [1, 4] at 2)
// CHECK-NEXT:    func.return
func.func @written_in_place(%a: memref<4xf32>, %y: memref<8xf32>) attributes {plan.parameters = 1} {
  %product = plan.alloc : memref<4xf32>
  plan.contract <0, 1, 1, 1> in f32 lhs(%a[2, 2]) rhs(%a[2, 2]) outputs(%product[2, 2])
  plan.copy source(%product[2, 2] by [1, 2]) target(%y[2, 2] by [4, 1] at 2)
  func.return
}

// A product must not write over its own operand, in a `while` any more than in a `for`.
// CHECK-LABEL: @needs_its_operand(
// CHECK:         plan.contract {{.*}} outputs(%square[2, 2])
// CHECK-NEXT:    plan.copy source(%square[4]) target(%carry[4])
func.func @needs_its_operand(%more: memref<1xi1>, %carry: memref<4xf32>) attributes {plan.parameters = 1} {
  scf.while () : () -> () {
    %goes_on = plan.load source(%more[]) -> i1
    scf.condition(%goes_on)
  } do {
    %square = plan.alloc : memref<4xf32>
    plan.contract <0, 1, 1, 1> in f32 lhs(%carry[2, 2]) rhs(%carry[2, 2]) outputs(%square[2, 2])
    plan.copy source(%square[4]) target(%carry[4])
    scf.yield
  }
  func.return
}
