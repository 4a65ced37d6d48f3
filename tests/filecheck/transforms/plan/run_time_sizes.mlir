// RUN: kina-opt %s -p convert-kina-to-linalg | mlir-opt | filecheck %s --check-prefix LINALG
// RUN: kina-opt %s -p convert-kina-to-linalg | kina-opt -p kina-bufferize,kina-fuse,kina-elide-copies | kina-opt | filecheck %s

// A reshape is a view, and the epilogue reads a size as a position.
// LINALG-LABEL: @product(%arg0: tensor<?x?x12xf32>
// LINALG:         tensor.dim {kina.size = "b"} %arg0
// CHECK-LABEL: @product(%x: memref<?xf32, #plan.length<"12 * b * t">>
// CHECK-NOT:     plan.alloc
// CHECK:         plan.contract <0, 1, 1, 1> in f32 lhs(%x["b * t", 12]) rhs(%w[12, 12]) inputs(%{{.*}}["b * t", 12] by [0, 0] at "t")
// CHECK-NOT:     plan.copy
func.func @product(%x: tensor<?x?x12xf32, #kina.sizes<"b", "t">>, %w: tensor<12x12xf32>) -> tensor<?x?x12xf32, #kina.sizes<"b", "t">> {
  %rows = kina.reshape %x : tensor<?x?x12xf32, #kina.sizes<"b", "t">> to tensor<?x12xf32, #kina.sizes<"b * t">>
  %product = kina.matmul %rows, %w : (tensor<?x12xf32, #kina.sizes<"b * t">>, tensor<12x12xf32>) -> tensor<?x12xf32, #kina.sizes<"b * t">>
  %y = kina.reshape %product : tensor<?x12xf32, #kina.sizes<"b * t">> to tensor<?x?x12xf32, #kina.sizes<"b", "t">>
  %t = kina.size <"t"> : tensor<?x?x12xf32, #kina.sizes<"b", "t">>
  %scaled = kina.div %y, %t : tensor<?x?x12xf32, #kina.sizes<"b", "t">>
  func.return %scaled : tensor<?x?x12xf32, #kina.sizes<"b", "t">>
}

// A loop takes its bounds from the sizes, and stacks its rows in the result.
// LINALG-LABEL: @backwards(
// CHECK-LABEL: @backwards(
// CHECK-DAG:     %[[N:.*]] = plan.size <"n">
// CHECK-DAG:     %[[LAST:.*]] = plan.size <"n - 1">
// CHECK:         scf.for %[[I:.*]] = %{{.*}} to %[[N]]
// CHECK:           %[[ROW:.*]] = arith.subi %[[LAST]], %[[I]]
// CHECK:           inputs(%{{.*}}, %x[3] + %[[ROW]] * 3 below "n")
// CHECK:           plan.copy source(%{{.*}}[3]) target(%0[3] + %[[ROW]] * 3 below "n")
func.func @backwards(%x: tensor<?x3xf32, #kina.sizes<"n">>, %v: tensor<3xf32>) -> tensor<?x3xf32, #kina.sizes<"n">> {
  %last, %rows = kina.scan(%v, %x) length <"n"> carried <1> reverse : (tensor<3xf32>, tensor<?x3xf32, #kina.sizes<"n">>) -> (tensor<3xf32>, tensor<?x3xf32, #kina.sizes<"n">>) {
  ^bb0(%carry: tensor<3xf32>, %row: tensor<3xf32>):
    %next = kina.add %carry, %row : tensor<3xf32>
    kina.yield %next, %next : tensor<3xf32>, tensor<3xf32>
  }
  func.return %rows : tensor<?x3xf32, #kina.sizes<"n">>
}

// With no indices, the check passes even though there is no row.
// LINALG-LABEL: @no_indices(
// CHECK-LABEL: @no_indices(
// CHECK:         plan.check_index {{.*}}limit = #kina.size<"maximum(n - 1, 2 - n)">
// CHECK:         tables(%x["n - 1", 3] at 3)
func.func @no_indices(%x: tensor<?x3xf32, #kina.sizes<"n">>, %i: tensor<?xi32, #kina.sizes<"n - 1">>) -> tensor<?x3xf32, #kina.sizes<"n - 1">> {
  %one = kina.full <1> : tensor<i32>
  %rest = kina.slice %x[%one] axis <0> : (tensor<?x3xf32, #kina.sizes<"n">>, tensor<i32>) -> tensor<?x3xf32, #kina.sizes<"n - 1">>
  %checked = kina.check_index %i below <"n - 1"> : (tensor<?xi32, #kina.sizes<"n - 1">>) -> tensor<?xi32, #kina.sizes<"n - 1">>
  %rows = kina.gather %rest[%checked] : (tensor<?x3xf32, #kina.sizes<"n - 1">>, tensor<?xi32, #kina.sizes<"n - 1">>) -> tensor<?x3xf32, #kina.sizes<"n - 1">>
  func.return %rows : tensor<?x3xf32, #kina.sizes<"n - 1">>
}

// The callee has no axis of size `n`, so it is passed that.
// LINALG: func.func private @kina.check_index.0(%arg0: tensor<?xi32>, %arg1: index)
