// RUN: ROUNDTRIP

// With the types that Paddle gives the results that its kernel keeps to itself.
%q = pd_op.data() {name = "q"} : tensor<2x6x4x8xbf16>
%k = pd_op.data() {name = "k"} : tensor<2x6x2x8xbf16>
%n = pir.null() : none
%o, %p, %l, %s = pd_op.flash_attn(%q, %k, %k, %n, %n) {causal = true} : tensor<2x6x4x8xbf16>, tensor<2x4x128x128xbf16>, tensor<2x4x128xf32>, tensor<2xi64>
%a, %b, %c = pd_op.flash_attn_grad(%q, %k, %k, %o, %l, %s, %n, %o) {causal = true} : tensor<2x6x4x8xbf16>, tensor<2x6x2x8xbf16>, tensor<2x6x2x8xbf16>

// CHECK: pd_op.flash_attn(%q, %k, %k,
// CHECK: pd_op.flash_attn_grad(%q, %k, %k,
