// RUN: kina-opt %s -p kina-fuse | filecheck %s

// The copy that flattens windows is larger than its source, so the contraction reads the source.
// CHECK-LABEL: @windows(
// CHECK-NEXT:    plan.contract <0, 1, 1, 2> in f32 lhs(%x[6, 3, 2] by [4, 4, 1]) rhs(%w[3, 2, 5])
// CHECK-NEXT:    func.return
func.func @windows(%x: memref<32xf32>, %w: memref<30xf32>, %y: memref<30xf32>) attributes {plan.parameters = 2} {
  %patches = plan.alloc : memref<36xf32>
  plan.copy source(%x[6, 3, 2] by [4, 4, 1]) target(%patches[6, 3, 2])
  plan.contract <0, 1, 1, 1> in f32 lhs(%patches[6, 6]) rhs(%w[6, 5]) outputs(%y[6, 5])
  func.return
}

// The epilogue reads the product transposed. The sum is stored too, since a copy wants it.
// CHECK-LABEL: @epilogue(
// CHECK:         plan.contract {{.*}} outputs(%sum[2, 3], %negated[2, 3] by [1, 2]) {
// CHECK-NEXT:    ^bb0(%[[SUM:[0-9]+]]: f32):
// CHECK-NEXT:      %[[NEGATED:.*]] = arith.negf %[[SUM]]
// CHECK-NEXT:      plan.yield %[[SUM]], %[[NEGATED]]
// CHECK-NOT:     plan.kernel
func.func @epilogue(%a: memref<12xf32>, %y: memref<6xf32>, %z: memref<6xf32>) attributes {plan.parameters = 1} {
  %sum = plan.alloc : memref<6xf32>
  %negated = plan.alloc : memref<6xf32>
  plan.contract <0, 1, 1, 1> in f32 lhs(%a[2, 4]) rhs(%a[4, 3]) outputs(%sum[2, 3])
  plan.nest inputs(%sum[3, 2] by [1, 3]) outputs(%negated[3, 2]) ["store"] {
  ^bb0(%x: f32):
    %minus = arith.negf %x : f32
    plan.yield %minus : f32
  }
  plan.copy source(%sum[6]) target(%y[6])
  plan.copy source(%negated[6]) target(%z[6])
  func.return
}

// Two loops over the same rows are one kernel, which owns the temporary between them.
// CHECK-LABEL: @rows(
// CHECK:         plan.kernel outer <1> {
// CHECK-NEXT:      %total = plan.alloc
// CHECK-NEXT:      plan.nest {{.*}} ["addf"]
// CHECK:           plan.nest {{.*}} ["store"]
// CHECK-NOT:     plan.kernel
func.func @rows(%x: memref<32xf32>, %y: memref<32xf32>) attributes {plan.parameters = 1} {
  %total = plan.alloc : memref<4xf32>
  %shares = plan.alloc : memref<32xf32>
  plan.nest inputs(%x[4, 8]) outputs(%total[4, 8] by [1, 0]) ["addf"] {
  ^bb0(%term: f32):
    plan.yield %term : f32
  }
  plan.nest inputs(%x[4, 8], %total[4, 8] by [1, 0]) outputs(%shares[4, 8]) ["store"] {
  ^bb0(%part: f32, %whole: f32):
    %share = arith.divf %part, %whole : f32
    plan.yield %share : f32
  }
  plan.copy source(%shares[32]) target(%y[32])
  func.return
}
