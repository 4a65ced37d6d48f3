// RUN: kina-opt %s -p kina-sparse-updates,kina-simplify | filecheck %s
!table = tensor<4096x2xf32>
!rows = tensor<3x2xf32>

// CHECK-LABEL: @subtracted(
// CHECK-NOT:     kina.sub {{.*}}4096x2
// CHECK:         kina.sub {{.*}}3x2
// CHECK-NOT:     kina.sub {{.*}}4096x2
// CHECK:         kina.scan(%t,
func.func @subtracted(%t: !table, %i: tensor<3xi32>, %u: !rows) -> !table {
  %zeros = kina.full <0.0> : !table
  %g = kina.scatter_add %zeros[%i] + %u : (!table, tensor<3xi32>, !rows) -> !table
  %y = "kina.sub"(%t, %g) : (!table, !table) -> !table
  func.return %y : !table
}

// Adding 0.0 turns -0.0 into 0.0, so the other rows are not skipped.
// CHECK-LABEL: @added(
// CHECK:         %[[ALL:.*]] = kina.add %t, {{.*}}4096x2
// CHECK:         kina.scan(%[[ALL]],
func.func @added(%t: !table, %i: tensor<3xi32>, %u: !rows) -> !table {
  %zeros = kina.full <0.0> : !table
  %g = kina.scatter_add %zeros[%i] + %u : (!table, tensor<3xi32>, !rows) -> !table
  %y = "kina.add"(%t, %g) : (!table, !table) -> !table
  func.return %y : !table
}
