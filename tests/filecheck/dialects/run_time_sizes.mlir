// RUN: kina-opt %s | kina-opt | filecheck %s
// RUN: kina-opt %s --print-op-generic | kina-opt | filecheck %s

// CHECK-LABEL: @sized(%x: tensor<?x4xf32, #kina.sizes<"n">>, %i: tensor<i32>)
func.func @sized(%x: tensor<?x4xf32, #kina.sizes<"n">>, %i: tensor<i32>) {
  // CHECK: kina.size <"floor((n + 1) / 2) - 1"> : tensor<i64>
  %start = kina.size <"floor((n - 1) / 2)"> : tensor<i64>
  // CHECK: kina.check_index %i below <"4 * n">
  %checked = kina.check_index %i below <"n * 4"> : (tensor<i32>) -> tensor<i32>
  // CHECK: to tensor<?xf32, #kina.sizes<"4 * n">>
  %flat = kina.reshape %x : tensor<?x4xf32, #kina.sizes<"n">> to tensor<?xf32, #kina.sizes<"4 * n">>
  func.return
}

// Version 1 held a limit or a length in a `#kina.int`.
// CHECK-LABEL: @old
func.func @old(%i: tensor<i32>) {
  // CHECK: kina.check_index %i below <5>
  %checked = "kina.check_index"(%i) <{limit = #kina.int<5>}> : (tensor<i32>) -> tensor<i32>
  func.return
}
