// RUN: kina-opt %s -p 'kina-select-device-kernels{tiles=true},kina-schedule-launches{tiles=true}' | filecheck %s
!long = memref<131072xbf16, "device">
!square = memref<1024xf32, "device">

// One tile would leave the GPU idle, so the long axis becomes a batch of parts, and their sum.
// CHECK-LABEL: @few_tiles(
// CHECK:         %[[PARTS:.*]] = plan.alloc
// CHECK:         plan.contract <1, 1, 1, 1>
// CHECK:         outputs(%[[PARTS]][
// CHECK:         plan.nest inputs(%[[PARTS]][{{.*}} outputs(%c[
func.func @few_tiles(%a: !long, %b: !long, %c: !square) attributes {plan.parameters = 2} {
  plan.contract <0, 1, 1, 1> in f32 lhs(%a[32, 4096]) {
  ^bb0(%x: bf16):
    %wide = arith.extf %x : bf16 to f32
    plan.yield %wide : f32
  } rhs(%b[4096, 32]) {
  ^bb0(%y: bf16):
    %wide = arith.extf %y : bf16 to f32
    plan.yield %wide : f32
  } outputs(%c[32, 32])
  func.return
}

// The first two share a launch. The third reads what the first writes, and so has its own.
// CHECK-LABEL: @small(
// CHECK:         cuda.joins_next
// CHECK-NEXT:    outputs(%a[
// CHECK-NOT:     cuda.joins_next
// CHECK:         outputs(%b[
// CHECK-NOT:     cuda.joins_next
// CHECK:         outputs(%c[
// CHECK-NOT:     cuda.joins_next
func.func @small(%a: !square, %b: !square, %c: !square) attributes {plan.parameters = 0} {
  plan.kernel outer <1> {
    plan.nest outputs(%a[1024]) ["store"] {
      %one = arith.constant 1.0 : f32
      plan.yield %one : f32
    }
  }
  plan.kernel outer <1> {
    plan.nest inputs(%a[1024]) outputs(%c[1024]) ["store"] {
    ^bb0(%x: f32):
      %negated = arith.negf %x : f32
      plan.yield %negated : f32
    }
  }
  plan.kernel outer <1> {
    plan.nest outputs(%b[1024]) ["store"] {
      %two = arith.constant 2.0 : f32
      plan.yield %two : f32
    }
  }
  func.return
}
