// RUN: kina-opt %s -p kina-select-kernels | filecheck %s --check-prefix=SELECTED
// RUN: kina-opt %s -p kina-select-kernels,kina-plan-arena,kina-outline-kernels | filecheck %s --check-prefix=OUTLINED
// RUN: kina-opt %s -p kina-select-kernels,kina-plan-arena,kina-outline-kernels,convert-plan-to-calls | filecheck %s --check-prefix=CALLS
// RUN: not kina-opt %s -p kina-plan-arena,convert-plan-to-calls 2>&1 | filecheck %s --check-prefix=EARLY

func.func @f(%i: memref<9xi64>, %u: memref<36xf32>, %t: memref<20xf32>) attributes {plan.parameters = 2} {
  plan.scatter_add indices(%i[9]) updates(%u[9, 4]) table(%t[5, 4])
  func.return
}

// SELECTED:      scf.for %[[N:[0-9]+]] =
// SELECTED-NEXT:   plan.load source(%i[] + %[[N]] * 1 below 9)
// SELECTED:        plan.nest inputs(%t[4] + %[[ROW:[0-9]+]] * 4 below 5, %u[4] + %[[N]] * 4 below 9)

// OUTLINED:      plan.launch {{.*}}kernel = @kernel_0
// OUTLINED:      func.func private @kernel_0(
// OUTLINED:        linalg.generic

// A tiny kernel in a loop is a plain call, which LLVM inlines.
// CALLS:         scf.for
// CALLS-NOT:       @kina_launch
// CALLS:           func.call @kernel_0(

// EARLY:         convert-plan-to-calls cannot lower this plan.scatter_add
