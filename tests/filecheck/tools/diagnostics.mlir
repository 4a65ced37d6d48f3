// RUN: kina-opt %s --split-input-file --verify-diagnostics | filecheck %s
// RUN: not kina-opt %s --split-input-file 2>&1 | filecheck %s --check-prefix=FIRST

builtin.module attributes {kina.version = 3 : i64} {}
// CHECK: version 3 of the kina dialect{{.*}}upgrade Kina
// FIRST: diagnostics.mlir:4:1: error: this IR is of version 3

// -----

builtin.module attributes {kina.version = "one"} {}
// CHECK: `kina.version` must be an integer

// -----

"kina.nothing"() : () -> ()
// CHECK: diagnostics.mlir:15:

// -----

builtin.module attributes {kina.version = 1 : i64} {}
// CHECK: builtin.module attributes {kina.version = 1 : i64}
