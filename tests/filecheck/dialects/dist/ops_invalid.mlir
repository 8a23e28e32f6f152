// RUN: pir-opt --split-input-file --verify-diagnostics %s

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{is declared as 5xf32, but the operands give 4xf32}}
%out = dist.reshard(%x) : !dist.tensor<5xf32, #mesh, [shard(0)]>

// -----

%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{dist.shard_tensor must yield a !dist.tensor}}
%out = dist.shard_tensor(%x) : tensor<4xf32>

// -----

// Another dtype.
#mesh = #dist.mesh<[dp = 2]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #mesh, [shard(0)]>
  // expected-error @below {{4xf32 and 2xf16 cannot be a tensor and its tile}}
  %out = dist.dtensor_to_local(%x) : tensor<2xf16>
})

// -----

// Another rank.
#mesh = #dist.mesh<[dp = 2]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "x"} : tensor<2x1xf32>
  // expected-error @below {{cannot be a tensor and its tile}}
  %out = dist.dtensor_from_local(%x) : !dist.tensor<4xf32, #mesh, [shard(0)]>
})
