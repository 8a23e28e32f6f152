// RUN: pir-opt --split-input-file --verify-diagnostics %s

#mesh = #dist.mesh<[dp = 2, mp = 2]>
// expected-error @below {{1 placements for a mesh of rank 2}}
%x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #mesh, [replicate]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{2 placements for a mesh of rank 1}}
#op = #dist.op<#mesh, () -> ([replicate, replicate])>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{shard dimension -3 is out of range for a tensor of rank 2}}
%x = pd_op.data() {name = "x"} : !dist.tensor<4x4xf32, #mesh, [shard(-3)]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{shard dimension 0 is out of range for a tensor of rank 0}}
#layout = #dist.layout<f32, #mesh, [shard(0)]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{unknown reduce type 'median'}}
%x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #mesh, [partial(median)]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{'split' is not a placement}}
%x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #mesh, [split(0)]>

// -----

// expected-error @below {{expected a mesh}}
%x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, "dp", [replicate]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{unknown dtype 'i4'}}
%x = pd_op.data() {name = "x"} : !dist.tensor<4xi4, #mesh, [replicate]>

// -----

// expected-error @below {{a tensor has at most 16 dimensions}}
%x = pd_op.data() {name = "x"} : tensor<1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1xf32>

// -----

// Sizes stay below 2^62.
// expected-error @below {{[4611686018427387904] is not a shape}}
%x = pd_op.data() {name = "x"} : tensor<4611686018427387904xf32>
