// RUN: kina-opt %s -p kina-expand-device-axes | filecheck %s --check-prefix DEVICE
// RUN: kina-opt %s -p convert-kina-to-linalg,kina-bufferize | filecheck %s

// The CPU's kernels see three axes.
// CHECK-LABEL: @host(
// CHECK:         plan.cumsum source(%x[2, 1000, 1]) sums({{.*}}reverse
// CHECK:         plan.argsort keys(%{{.*}}[2, 1000, 1]) order(%{{.*}}[2, 5, 1])
// DEVICE-LABEL: @host(
// DEVICE:         kina.cumsum
// DEVICE:         kina.argsort
func.func @host(%x: tensor<2x1000xf32>) -> tensor<2x5xi32> {
  %sums = kina.cumsum %x axis <1> reverse : (tensor<2x1000xf32>) -> tensor<2x1000xf32>
  %top = kina.argsort %sums axis <1> descending : (tensor<2x1000xf32>) -> tensor<2x5xi32>
  func.return %top : tensor<2x5xi32>
}

// A top-k needs no loop over the steps of a sorting network.
// DEVICE-LABEL: @device(
// DEVICE-NOT:     {{kina.cumsum|kina.argsort|kina.scan}}
// DEVICE:         func.return
func.func @device(%x: tensor<1000xf32, #kina.device>) -> tensor<5xi32, #kina.device> {
  %sums = kina.cumsum %x axis <0> : (tensor<1000xf32, #kina.device>) -> tensor<1000xf32, #kina.device>
  %top = kina.argsort %sums axis <0> : (tensor<1000xf32, #kina.device>) -> tensor<5xi32, #kina.device>
  func.return %top : tensor<5xi32, #kina.device>
}
