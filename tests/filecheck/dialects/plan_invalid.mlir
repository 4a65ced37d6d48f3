// RUN: kina-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: `source` must be one view
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.copy source(%a[4], %a[4]) target(%b[4])
  func.return
}

// -----

// CHECK: a view of `target` passes its buffer's end
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.copy source(%a[4]) target(%b[4] at 5)
  func.return
}

// -----

// CHECK: its views must have one shape
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.copy source(%a[4]) target(%b[2, 2])
  func.return
}

// -----

// CHECK: a transfer must be dense
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.copy source(%a[4] by [2]) target(%d[4])
  func.return
}

// -----

// CHECK: a view of `target` must be writable
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  %c = plan.constant "00000000" : memref<1xf32>
  plan.copy source(%a[]) target(%c[])
  func.return
}

// -----

// CHECK: stores to one element several times
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.nest inputs(%a[4]) outputs(%b[4] by [0]) ["store"] {
  ^bb0(%x: f32):
    plan.yield %x : f32
  }
  func.return
}

// -----

// CHECK: cannot combine with subf
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.nest inputs(%a[4]) outputs(%b[4] by [0]) ["subf"] {
  ^bb0(%x: f32):
    plan.yield %x : f32
  }
  func.return
}

// -----

// CHECK: expected arguments of the body of (bf16), but found (f32)
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.nest inputs(%h[4]) outputs(%b[4]) ["store"] {
  ^bb0(%x: f32):
    plan.yield %x : f32
  }
  func.return
}

// -----

// CHECK: `rhs` must have the shape [4, 2]
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.contract <0, 1, 1, 1> in f32 lhs(%a[2, 4]) rhs(%a[2, 2]) outputs(%b[2, 2])
  func.return
}

// -----

// CHECK: expected arguments of the left prologue of (bf16), but found (f32)
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.contract <0, 1, 1, 1> in f32 lhs(%h[2, 4]) rhs(%a[4, 2]) outputs(%b[2, 2])
  func.return
}

// -----

// CHECK: needs integers of rank 1
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  plan.scatter_add indices(%a[2]) updates(%a[2, 2]) table(%b[4, 2])
  func.return
}

// -----

// CHECK: needs a view of rank 0
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>, %h: memref<8xbf16>, %d: memref<8xf32, "device">) {
  %x = plan.load source(%a[2]) -> f32
  func.return
}
