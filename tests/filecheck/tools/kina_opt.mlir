// RUN: kina-opt %s -p kina-inline,kina-simplify | filecheck %s
// RUN: kina-opt --pass-pipeline='builtin.module( kina-inline, kina-simplify )' < %s | filecheck %s
// RUN: kina-opt %s -p kina-inline -o %t && filecheck %s < %t
// RUN: kina-opt %s -p kina-inline --print-ir-after-all --time-passes 2>&1 | filecheck %s --check-prefix=TRACE
// RUN: kina-opt --help | filecheck %s --check-prefix=HELP
// RUN: not kina-opt %s -p kina-inlined 2>&1 | filecheck %s --check-prefix=UNKNOWN
// RUN: not kina-opt %s.missing 2>&1 | filecheck %s --check-prefix=MISSING
// RUN: not kina-opt < /dev/null 2>&1 | filecheck %s --check-prefix=EMPTY
// RUN: not kina-opt %s -p kina-select-kernels 2>&1 | filecheck %s --check-prefix=EARLY

func.func private @same(%x: tensor<2xf32>) -> tensor<2xf32> {
  func.return %x : tensor<2xf32>
}

func.func @f(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = func.call @same(%x) : (tensor<2xf32>) -> tensor<2xf32>
  func.return %y : tensor<2xf32>
}

// CHECK:      func.func @f(%[[X:\w+]]:
// CHECK-NEXT:   func.return %[[X]]

// TRACE:      {{[0-9.]+}} s kina-inline
// TRACE-NEXT: // IR after kina-inline
// HELP:       kina-reverse-ad {{.+}}
// UNKNOWN:    kina-opt: error: bad pass pipeline: {{.*}}kina-inlined
// MISSING:    kina-opt: error: {{.*}}.missing: No such file
// EMPTY:      <stdin>:1:1: error: there is no IR
// EARLY:      error: {{.*}} is not a plan: run kina-bufferize first
