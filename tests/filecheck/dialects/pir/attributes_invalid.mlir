// RUN: pir-opt --split-input-file --verify-diagnostics %s

// expected-error @below {{the attribute 'name' should be a string}}
%out = pd_op.data() {name = 1} : tensor<2xf32>

// -----

// expected-error @below {{the attribute 'struct_name' should be a string}}
%out = pd_op.data() {name = "x", struct_name = 1} : tensor<2xf32>

// -----

// expected-error @below {{the attribute 'job' should be a string}}
%out = pd_op.data() {job = 1, name = "x"} : tensor<2xf32>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{the attribute 'op_dist_attr' should be a #dist.op}}
%out = pd_op.data() {name = "x", op_dist_attr = #mesh} : tensor<2xf32>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{the attribute 'layout' should be a #dist.layout}}
%out = pd_op.data() {layout = #mesh, name = "x"} : tensor<2xf32>

// -----

// An unknown role.
// expected-error @below {{the attribute 'op_role' should be one of forward, backward, optimize}}
%out = pd_op.data() {name = "x", op_role = "sideways"} : tensor<2xf32>

// -----

// Neither a name nor a number of Paddle's.
// expected-error @below {{the attribute 'op_role' should be one of forward, backward, optimize}}
%out = pd_op.data() {name = "x", op_role = 0.5} : tensor<2xf32>

// -----

// expected-error @below {{the attribute 'chunk_id' should be an integer}}
%out = pd_op.data() {chunk_id = "first", name = "x"} : tensor<2xf32>

// -----

// expected-error @below {{the attribute 'rng_id' should be an integer}}
%out = pd_op.seed() {rng_id = 0.5} : tensor<1xi32>

// -----

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{op_dist_attr places 2 operands, but pd_op.relu has 1}}
%out = pd_op.relu(%x) {op_dist_attr = #dist.op<#mesh, ([replicate], [replicate]) -> ([replicate])>} : tensor<2xf32>

// -----

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{op_dist_attr places 0 results, but pd_op.relu has 1}}
%out = pd_op.relu(%x) {op_dist_attr = #dist.op<#mesh, ([replicate]) -> ()>} : tensor<2xf32>

// -----

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{shard dimension 1 is out of range for a tensor of rank 1}}
%out = pd_op.relu(%x) {op_dist_attr = #dist.op<#mesh, ([shard(1)]) -> ([replicate])>} : tensor<2xf32>
