// Every op prints as it is written here, also after an iteration through the generic form.
// RUN: kina-opt %s | kina-opt --print-op-generic | kina-opt | filecheck %s

// CHECK-LABEL: @literals(
func.func @literals() {
  %special = kina.constant <inf, -inf, nan, -0.0, 0.0> : tensor<5xf32>
  // CHECK-NEXT: %special = kina.constant <inf, -inf, nan, -0.0, 0.0> : tensor<5xf32>
  %zeros = kina.constant <0.0, -0.0> : tensor<2xf64>
  // CHECK-NEXT: %zeros = kina.constant <0.0, -0.0> : tensor<2xf64>
  %tiny = kina.constant <5.0e-324, 1.7976931348623157e+308> : tensor<2xf64>
  // CHECK-NEXT: %tiny = kina.constant <5.0e-324, 1.7976931348623157e+308> : tensor<2xf64>
  %mask = kina.full <-inf> : tensor<4xbf16>
  // CHECK-NEXT: %mask = kina.full <-inf> : tensor<4xbf16>
  %minus = kina.full <-0.0> : tensor<f16>
  // CHECK-NEXT: %minus = kina.full <-0.0> : tensor<f16>
  %none = kina.full <nan> : tensor<0x2xf32>
  // CHECK-NEXT: %none = kina.full <nan> : tensor<0x2xf32>
  %wide = kina.constant <-9223372036854775808, 9223372036854775807> : tensor<2xi64>
  // CHECK-NEXT: %wide = kina.constant <-9223372036854775808, 9223372036854775807> : tensor<2xi64>
  %unsigned = kina.full <4294967295> : tensor<ui32>
  // CHECK-NEXT: %unsigned = kina.full <4294967295> : tensor<ui32>
  %truth = kina.full <1> : tensor<200xi1>
  // CHECK-NEXT: %truth = kina.full <1> : tensor<200xi1>
  %iota = kina.iota axis <1> : tensor<2x3xi32>
  // CHECK-NEXT: %iota = kina.iota axis <1> : tensor<2x3xi32>
  func.return
}

// CHECK-LABEL: @elementwise(
func.func @elementwise(%x: tensor<2x3xf32>, %i: tensor<2x3xi32>, %b: tensor<2x3xi1>) {
  %neg = kina.neg %x : tensor<2x3xf32>
  // CHECK-NEXT: %neg = kina.neg %x : tensor<2x3xf32>
  %abs = kina.abs %x : tensor<2x3xf32>
  // CHECK-NEXT: %abs = kina.abs %x : tensor<2x3xf32>
  %sign = kina.sign %x : tensor<2x3xf32>
  // CHECK-NEXT: %sign = kina.sign %x : tensor<2x3xf32>
  %sqrt = kina.sqrt %x : tensor<2x3xf32>
  // CHECK-NEXT: %sqrt = kina.sqrt %x : tensor<2x3xf32>
  %rsqrt = kina.rsqrt %x : tensor<2x3xf32>
  // CHECK-NEXT: %rsqrt = kina.rsqrt %x : tensor<2x3xf32>
  %exp = kina.exp %x : tensor<2x3xf32>
  // CHECK-NEXT: %exp = kina.exp %x : tensor<2x3xf32>
  %expm1 = kina.expm1 %x : tensor<2x3xf32>
  // CHECK-NEXT: %expm1 = kina.expm1 %x : tensor<2x3xf32>
  %log = kina.log %x : tensor<2x3xf32>
  // CHECK-NEXT: %log = kina.log %x : tensor<2x3xf32>
  %log1p = kina.log1p %x : tensor<2x3xf32>
  // CHECK-NEXT: %log1p = kina.log1p %x : tensor<2x3xf32>
  %sin = kina.sin %x : tensor<2x3xf32>
  // CHECK-NEXT: %sin = kina.sin %x : tensor<2x3xf32>
  %cos = kina.cos %x : tensor<2x3xf32>
  // CHECK-NEXT: %cos = kina.cos %x : tensor<2x3xf32>
  %tanh = kina.tanh %x : tensor<2x3xf32>
  // CHECK-NEXT: %tanh = kina.tanh %x : tensor<2x3xf32>
  %erf = kina.erf %x : tensor<2x3xf32>
  // CHECK-NEXT: %erf = kina.erf %x : tensor<2x3xf32>
  %sigmoid = kina.sigmoid %x : tensor<2x3xf32>
  // CHECK-NEXT: %sigmoid = kina.sigmoid %x : tensor<2x3xf32>
  %floor = kina.floor %x : tensor<2x3xf32>
  // CHECK-NEXT: %floor = kina.floor %x : tensor<2x3xf32>
  %ceil = kina.ceil %x : tensor<2x3xf32>
  // CHECK-NEXT: %ceil = kina.ceil %x : tensor<2x3xf32>
  %stop_gradient = kina.stop_gradient %x : tensor<2x3xf32>
  // CHECK-NEXT: %stop_gradient = kina.stop_gradient %x : tensor<2x3xf32>
  %add = kina.add %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %add = kina.add %x, %neg : tensor<2x3xf32>
  %sub = kina.sub %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %sub = kina.sub %x, %neg : tensor<2x3xf32>
  %mul = kina.mul %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %mul = kina.mul %x, %neg : tensor<2x3xf32>
  %div = kina.div %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %div = kina.div %x, %neg : tensor<2x3xf32>
  %rem = kina.rem %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %rem = kina.rem %x, %neg : tensor<2x3xf32>
  %pow = kina.pow %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %pow = kina.pow %x, %neg : tensor<2x3xf32>
  %maximum = kina.maximum %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %maximum = kina.maximum %x, %neg : tensor<2x3xf32>
  %minimum = kina.minimum %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %minimum = kina.minimum %x, %neg : tensor<2x3xf32>
  %eq = kina.eq %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %eq = kina.eq %x, %neg : tensor<2x3xf32>
  %ne = kina.ne %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %ne = kina.ne %x, %neg : tensor<2x3xf32>
  %lt = kina.lt %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %lt = kina.lt %x, %neg : tensor<2x3xf32>
  %le = kina.le %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %le = kina.le %x, %neg : tensor<2x3xf32>
  %gt = kina.gt %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %gt = kina.gt %x, %neg : tensor<2x3xf32>
  %ge = kina.ge %x, %neg : tensor<2x3xf32>
  // CHECK-NEXT: %ge = kina.ge %x, %neg : tensor<2x3xf32>
  %bit_and = kina.bit_and %i, %i : tensor<2x3xi32>
  // CHECK-NEXT: %bit_and = kina.bit_and %i, %i : tensor<2x3xi32>
  %bit_or = kina.bit_or %i, %i : tensor<2x3xi32>
  // CHECK-NEXT: %bit_or = kina.bit_or %i, %i : tensor<2x3xi32>
  %bit_xor = kina.bit_xor %i, %i : tensor<2x3xi32>
  // CHECK-NEXT: %bit_xor = kina.bit_xor %i, %i : tensor<2x3xi32>
  %shift_left = kina.shift_left %i, %i : tensor<2x3xi32>
  // CHECK-NEXT: %shift_left = kina.shift_left %i, %i : tensor<2x3xi32>
  %shift_right = kina.shift_right %i, %i : tensor<2x3xi32>
  // CHECK-NEXT: %shift_right = kina.shift_right %i, %i : tensor<2x3xi32>
  %not = kina.not %b : tensor<2x3xi1>
  // CHECK-NEXT: %not = kina.not %b : tensor<2x3xi1>
  %and = kina.and %b, %not : tensor<2x3xi1>
  // CHECK-NEXT: %and = kina.and %b, %not : tensor<2x3xi1>
  %or = kina.or %b, %not : tensor<2x3xi1>
  // CHECK-NEXT: %or = kina.or %b, %not : tensor<2x3xi1>
  %where = kina.where %b, %x, %neg : (tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  // CHECK-NEXT: %where = kina.where %b, %x, %neg : (tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %cast = kina.cast %x : tensor<2x3xf32> to tensor<2x3xi32>
  // CHECK-NEXT: %cast = kina.cast %x : tensor<2x3xf32> to tensor<2x3xi32>
  %to = kina.to %x : tensor<2x3xf32> to tensor<2x3xf32, #kina.device>
  // CHECK-NEXT: %to = kina.to %x : tensor<2x3xf32> to tensor<2x3xf32, #kina.device>
  func.return
}

// CHECK-LABEL: @shapes_and_reductions(
func.func @shapes_and_reductions(%x: tensor<2x3xf32>) {
  %broadcast = kina.broadcast %x : tensor<2x3xf32> to tensor<4x2x3xf32>
  // CHECK-NEXT: %broadcast = kina.broadcast %x : tensor<2x3xf32> to tensor<4x2x3xf32>
  %reshape = kina.reshape %x : tensor<2x3xf32> to tensor<6xf32>
  // CHECK-NEXT: %reshape = kina.reshape %x : tensor<2x3xf32> to tensor<6xf32>
  %transpose = kina.transpose %x by <1, 0> : (tensor<2x3xf32>) -> tensor<3x2xf32>
  // CHECK-NEXT: %transpose = kina.transpose %x by <1, 0> : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %concat = kina.concat %x, %x axis <0> : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<4x3xf32>
  // CHECK-NEXT: %concat = kina.concat %x, %x axis <0> : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<4x3xf32>
  %sum = kina.sum %x over <0, 1> : (tensor<2x3xf32>) -> tensor<f32>
  // CHECK-NEXT: %sum = kina.sum %x over <0, 1> : (tensor<2x3xf32>) -> tensor<f32>
  %max = kina.max %x over <0> : (tensor<2x3xf32>) -> tensor<3xf32>
  // CHECK-NEXT: %max = kina.max %x over <0> : (tensor<2x3xf32>) -> tensor<3xf32>
  %min = kina.min %x over <1> : (tensor<2x3xf32>) -> tensor<2xf32>
  // CHECK-NEXT: %min = kina.min %x over <1> : (tensor<2x3xf32>) -> tensor<2xf32>
  %argmax = kina.argmax %x axis <1> : (tensor<2x3xf32>) -> tensor<2xi32>
  // CHECK-NEXT: %argmax = kina.argmax %x axis <1> : (tensor<2x3xf32>) -> tensor<2xi32>
  %matmul = kina.matmul %x, %transpose : (tensor<2x3xf32>, tensor<3x2xf32>) -> tensor<2x2xf32>
  // CHECK-NEXT: %matmul = kina.matmul %x, %transpose : (tensor<2x3xf32>, tensor<3x2xf32>) -> tensor<2x2xf32>
  func.return
}

// CHECK-LABEL: @indexing(
func.func @indexing(%x: tensor<2x3xf32>, %at: tensor<i32>, %i: tensor<2x3xi32>) {
  %ok = kina.check_index %at below <2> : (tensor<i32>) -> tensor<i32>
  // CHECK-NEXT: %ok = kina.check_index %at below <2> : (tensor<i32>) -> tensor<i32>
  kina.print "at \22", %at : tensor<i32>
  // CHECK-NEXT: kina.print "at \22", %at : tensor<i32>
  %slice = kina.slice %x[%ok] axis <1> : (tensor<2x3xf32>, tensor<i32>) -> tensor<2x2xf32>
  // CHECK-NEXT: %slice = kina.slice %x[%ok] axis <1> : (tensor<2x3xf32>, tensor<i32>) -> tensor<2x2xf32>
  %update = kina.update_slice %x[%ok] = %slice axis <1> : (tensor<2x3xf32>, tensor<i32>, tensor<2x2xf32>) -> tensor<2x3xf32>
  // CHECK-NEXT: %update = kina.update_slice %x[%ok] = %slice axis <1> : (tensor<2x3xf32>, tensor<i32>, tensor<2x2xf32>) -> tensor<2x3xf32>
  %row = kina.gather %x[%ok] : (tensor<2x3xf32>, tensor<i32>) -> tensor<3xf32>
  // CHECK-NEXT: %row = kina.gather %x[%ok] : (tensor<2x3xf32>, tensor<i32>) -> tensor<3xf32>
  %scatter = kina.scatter_add %x[%ok] + %row : (tensor<2x3xf32>, tensor<i32>, tensor<3xf32>) -> tensor<2x3xf32>
  // CHECK-NEXT: %scatter = kina.scatter_add %x[%ok] + %row : (tensor<2x3xf32>, tensor<i32>, tensor<3xf32>) -> tensor<2x3xf32>
  %taken = kina.take_along_axis %x[%i] axis <0> : (tensor<2x3xf32>, tensor<2x3xi32>) -> tensor<2x3xf32>
  // CHECK-NEXT: %taken = kina.take_along_axis %x[%i] axis <0> : (tensor<2x3xf32>, tensor<2x3xi32>) -> tensor<2x3xf32>
  func.return
}

// CHECK-LABEL: @axes(
func.func @axes(%x: tensor<2x5xi8>) {
  %flipped = kina.flip %x axis <1> : (tensor<2x5xi8>) -> tensor<2x5xi8>
  // CHECK-NEXT: %flipped = kina.flip %x axis <1> : (tensor<2x5xi8>) -> tensor<2x5xi8>
  %sums = kina.cumsum %x axis <0> reverse : (tensor<2x5xi8>) -> tensor<2x5xi8>
  // CHECK-NEXT: %sums = kina.cumsum %x axis <0> reverse : (tensor<2x5xi8>) -> tensor<2x5xi8>
  %top = kina.argsort %x axis <1> descending : (tensor<2x5xi8>) -> tensor<2x3xi32>
  // CHECK-NEXT: %top = kina.argsort %x axis <1> descending : (tensor<2x5xi8>) -> tensor<2x3xi32>
  %windows = kina.windows %x axis <1> stride <2> dilation <1> : (tensor<2x5xi8>) -> tensor<2x2x3xi8>
  // CHECK-NEXT: %windows = kina.windows %x axis <1> stride <2> dilation <1> : (tensor<2x5xi8>) -> tensor<2x2x3xi8>
  %added = kina.overlap_add %windows axis <1> stride <2> dilation <1> : (tensor<2x2x3xi8>) -> tensor<2x5xi8>
  // CHECK-NEXT: %added = kina.overlap_add %windows axis <1> stride <2> dilation <1> : (tensor<2x2x3xi8>) -> tensor<2x5xi8>
  func.return
}

// CHECK-LABEL: @control(
func.func @control(%x: tensor<2x3xf32>, %v: tensor<3xf32>, %b: tensor<i1>) {
  %last, %rows = kina.scan(%v, %x) length <2> carried <1> reverse : (tensor<3xf32>, tensor<2x3xf32>) -> (tensor<3xf32>, tensor<2x3xf32>) {
  ^bb0(%carry: tensor<3xf32>, %row: tensor<3xf32>):
    kina.yield %row, %carry : tensor<3xf32>, tensor<3xf32>
  }
  // CHECK-NEXT: %last, %rows = kina.scan(%v, %x) length <2> carried <1> reverse : (tensor<3xf32>, tensor<2x3xf32>) -> (tensor<3xf32>, tensor<2x3xf32>) {
  // CHECK-NEXT: ^bb0(%carry: tensor<3xf32>, %row: tensor<3xf32>):
  // CHECK-NEXT: kina.yield %row, %carry : tensor<3xf32>, tensor<3xf32>
  // CHECK-NEXT: }
  %chosen = kina.if %b : (tensor<i1>) -> tensor<3xf32> {
    kina.yield %v : tensor<3xf32>
  } else {
    kina.yield %last : tensor<3xf32>
  }
  // CHECK-NEXT: %chosen = kina.if %b : (tensor<i1>) -> tensor<3xf32> {
  // CHECK-NEXT: kina.yield %v : tensor<3xf32>
  // CHECK-NEXT: } else {
  // CHECK-NEXT: kina.yield %last : tensor<3xf32>
  // CHECK-NEXT: }
  %p, %q = kina.destructure %x, %v : (tensor<2x3xf32>, tensor<3xf32>) -> (tensor<2x3xf32>, tensor<3xf32>)
  // CHECK-NEXT: %p, %q = kina.destructure %x, %v : (tensor<2x3xf32>, tensor<3xf32>) -> (tensor<2x3xf32>, tensor<3xf32>)
  func.return
}

func.func private @identity(%v: tensor<3xf32>) -> tensor<3xf32> {
  func.return %v : tensor<3xf32>
}

// CHECK-LABEL: @handlers(
func.func @handlers(%v: tensor<3xf32>) {
  %y, %g = kina.handle_reverse @identity(%v) wrt <0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  // CHECK-NEXT: %y, %g = kina.handle_reverse @identity(%v) wrt <0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  %z, %dz = kina.handle_forward @identity(%v) wrt <0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  // CHECK-NEXT: %z, %dz = kina.handle_forward @identity(%v) wrt <0> seeds(%v : tensor<3xf32>) : (tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  func.return
}

// CHECK-LABEL: @transformations(
func.func @transformations(%x: tensor<2x3xf32>, %v: tensor<3xf32>, %b: tensor<i1>) {
  %last = kina.while(%v) : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%tested: tensor<3xf32>):
    kina.yield %b : tensor<i1>
  } do {
  ^bb1(%carry: tensor<3xf32>):
    kina.yield %carry : tensor<3xf32>
  }
  // CHECK-NEXT: %last = kina.while(%v) : (tensor<3xf32>) -> tensor<3xf32> {
  // CHECK: } do {
  %rows = kina.map(%x) length <2> : (tensor<2x3xf32>) -> tensor<2x3xf32> {
  ^bb0(%row: tensor<3xf32>):
    kina.yield %row : tensor<3xf32>
  }
  // CHECK: %rows = kina.map(%x) length <2> : (tensor<2x3xf32>) -> tensor<2x3xf32> {
  %again = kina.checkpoint recomputes : (tensor<3xf32>) {
    kina.yield %v : tensor<3xf32>
  }
  // CHECK: %again = kina.checkpoint recomputes : (tensor<3xf32>) {
  %y = kina.custom_jvp(%v, %last) captured ["last"] : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%argument: tensor<3xf32>, %captured: tensor<3xf32>):
    kina.yield %argument : tensor<3xf32>
  } rule {
  ^bb1(%result: tensor<3xf32>, %tangent: tensor<3xf32>):
    kina.yield %tangent : tensor<3xf32>
  }
  // CHECK: %y = kina.custom_jvp(%v, %last) captured ["last"] : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32> {
  // CHECK: } rule {
  %z = kina.custom_vjp(%v) captured [] : (tensor<3xf32>) -> tensor<3xf32> {
  ^bb0(%argument: tensor<3xf32>):
    kina.yield %argument : tensor<3xf32>
  } rule {
  ^bb1(%result: tensor<3xf32>, %cotangent: tensor<3xf32>):
    kina.yield %cotangent : tensor<3xf32>
  }
  // CHECK: %z = kina.custom_vjp(%v) captured [] : (tensor<3xf32>) -> tensor<3xf32> {
  %w, %g = kina.handle_reverse @identity(%v) wrt <0> seeds(%v : tensor<3xf32>) computed <0> : (tensor<3xf32>) -> (tensor<3xf32>, tensor<3xf32>)
  // CHECK: seeds(%v : tensor<3xf32>) computed <0> :
  func.return
}
