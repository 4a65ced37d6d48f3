// RUN: kina-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: the condition must be a Bool of rank 0
func.func @f(%v: tensor<3xf32>) {
  %0 = kina.while(%v) : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %a : tensor<3xf32>
  } do {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %a : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: expected a next carry of (tensor<3xf32>)
func.func @f(%v: tensor<3xf32>, %b: tensor<i1>) {
  %0 = kina.while(%v) : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %b : tensor<i1>
  } do {
  ^bb0(%a: tensor<3xf32>):
    kina.yield %b : tensor<i1>
  }
  func.return
}

// -----

// CHECK: expected operands of (tensor<5x3xf32>)
func.func @f(%x: tensor<2x3xf32>) {
  %0 = kina.map(%x) length <5> : (tensor<2x3xf32>) -> tensor<5x3xf32> {
  ^bb0(%row: tensor<3xf32>):
    kina.yield %row : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: expected results of (tensor<3xf32>)
func.func @f(%v: tensor<3xf32>) {
  %0 = kina.checkpoint : (tensor<f32>) {
    kina.yield %v : tensor<3xf32>
  }
  func.return
}

// -----

// CHECK: expected derivatives of (tensor<3xf32>)
func.func @f(%v: tensor<3xf32>, %s: tensor<f32>) {
  %0 = kina.custom_vjp(%v) captured [] : (tensor<3xf32>) -> tensor<f32> {
  ^bb0(%x: tensor<3xf32>):
    %y = kina.sum %x over <0> : (tensor<3xf32>) -> tensor<f32>
    kina.yield %y : tensor<f32>
  } rule {
  ^bb0(%y: tensor<f32>, %ct: tensor<f32>):
    kina.yield %ct : tensor<f32>
  }
  func.return
}

// -----

// CHECK: a floating value that the body uses must be an operand
func.func @f(%v: tensor<3xf32>, %w: tensor<3xf32>) {
  %0 = kina.custom_jvp(%v) captured [] : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%x: tensor<3xf32>):
    kina.yield %w : tensor<3xf32>
  } rule {
  ^bb0(%y: tensor<3xf32>, %dx: tensor<3xf32>):
    kina.yield %dx : tensor<3xf32>
  }
  func.return
}
