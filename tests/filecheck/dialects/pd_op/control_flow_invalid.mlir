// RUN: pir-opt --split-input-file --verify-diagnostics %s

// A float.
%x = pd_op.data() {name = "x"} : tensor<1xf32>
// expected-error @below {{the first operand should be one boolean}}
pd_op.if(%x) ({
  pir.yield()
}, {
  pir.yield()
})

// -----

// Two booleans.
%flags = pd_op.data() {name = "flags"} : tensor<2xi1>
// expected-error @below {{the first operand should be one boolean}}
pd_op.while(%flags) ({
  pir.yield(%flags)
})

// -----

// No operand.
// expected-error @below {{the first operand should be one boolean}}
pd_op.while() ({
  pir.yield()
})
