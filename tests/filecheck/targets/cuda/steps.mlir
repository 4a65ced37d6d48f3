// RUN: kina-opt %s -p kina-spill-temporaries | filecheck %s --check-prefix=SPILLED
// RUN: kina-opt %s -p kina-spill-temporaries,kina-plan-arena,kina-outline-device-kernels,kina-expand-device-math,convert-plan-to-calls | filecheck %s
// RUN: not kina-opt %s -p kina-plan-arena,convert-plan-to-calls 2>&1 | filecheck %s --check-prefix=EARLY
!row = memref<16384xf32, "device">

func.func @f(%x: !row, %y: !row) attributes {plan.parameters = 1} {
  plan.kernel outer <0> {
    %large = plan.alloc : !row
    plan.nest inputs(%x[16384]) outputs(%large[16384]) ["store"] {
    ^bb0(%a: f32):
      %power = math.exp %a : f32
      plan.yield %power : f32
    }
    plan.nest inputs(%large[128, 128] by [1, 128]) outputs(%y[128, 128]) ["store"] {
    ^bb0(%b: f32):
      plan.yield %b : f32
    }
  }
  func.return
}

// A row of 64 KB does not fit in shared memory.
// SPILLED:      %large = plan.alloc
// SPILLED-NEXT: plan.kernel

// CHECK:     func.call @kina_device_launch(
// CHECK:     gpu.module
// CHECK-NOT:   math.exp
// CHECK:       gpu.barrier

// Device work is never dropped.
// EARLY:     convert-plan-to-calls cannot lower this plan.kernel
