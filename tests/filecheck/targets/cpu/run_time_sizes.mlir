// RUN: kina-opt %s -p kina-select-kernels | filecheck %s --check-prefix=SELECTED
// RUN: kina-opt %s -p kina-select-kernels,kina-plan-arena,kina-outline-kernels | filecheck %s --check-prefix=OUTLINED

func.func @columns(%x: memref<?xf32, #plan.length<"8 * n">>, %y: memref<8xf32>) attributes {plan.parameters = 1} {
  plan.kernel outer <0> {
    plan.nest inputs(%x["n", 8]) outputs(%y["n", 8] by [0, 1]) ["addf"] {
    ^bb0(%a: f32):
      plan.yield %a : f32
    }
  }
  func.return
}

// Whole blocks, what is left, and then the sum of their sums, in F64.
// SELECTED: plan.nest inputs(%x["floor(n / 64)", "minimum(n, 64)", 8] by [512, 8, 1])
// SELECTED: plan.nest inputs(%x[{{.*}}] by [512, 8, 1] at "512 * floor(n / 64)")
// SELECTED: arith.extf {{.*}} to f64
// SELECTED: arith.truncf {{.*}} to f32

// The first two differ only in the size that they are told.
// OUTLINED: plan.launch {{.*}}kernel = @kernel_0, {{.*}} sizes = #kina.sizes<"minimum(n, 64)">
// OUTLINED: plan.launch {{.*}}kernel = @kernel_0, {{.*}} sizes = #kina.sizes<"n - 64 * floor(n / 64)">
// OUTLINED: plan.launch {{.*}}kernel = @kernel_1
