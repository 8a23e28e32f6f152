// RUN: pir-opt --split-input-file --verify-diagnostics %s

#mesh = #dist.mesh<[ep = 2]>
#first = #dist.mesh<[ep = 1]>
#second = #dist.mesh<[ep = 1], ranks = [1]>
%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{needs an op_dist_attr that places all its tensors}}
%0, %1 = dist.moe_sub_mesh_tensors(%x) : tensor<2xf32>, tensor<2xf32>

// -----

#mesh = #dist.mesh<[ep = 2]>
#first = #dist.mesh<[ep = 1]>
#second = #dist.mesh<[ep = 1], ranks = [1]>
%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{the pieces' meshes should be the slices of}}
%0, %1 = dist.moe_sub_mesh_tensors(%x) {op_dist_attr = #dist.op<#mesh, ([shard(0)]) -> ([replicate] on #first, [replicate] on #first)>} : tensor<2xf32>, tensor<2xf32>

// -----

#mesh = #dist.mesh<[ep = 2]>
#first = #dist.mesh<[ep = 1]>
#second = #dist.mesh<[ep = 1], ranks = [1]>
%x = pd_op.data() {name = "x"} : tensor<3xf32>
// expected-error @below {{does not split evenly}}
%0, %1 = dist.moe_sub_mesh_tensors(%x) {op_dist_attr = #dist.op<#mesh, ([shard(0)]) -> ([replicate] on #first, [replicate] on #second)>} : tensor<2xf32>, tensor<2xf32>

// -----

#mesh = #dist.mesh<[ep = 2]>
#first = #dist.mesh<[ep = 1]>
#second = #dist.mesh<[ep = 1], ranks = [1]>
%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{is 2xf32, not 4xf32}}
%0, %1 = dist.moe_sub_mesh_tensors(%x) {op_dist_attr = #dist.op<#mesh, ([shard(0)]) -> ([replicate] on #first, [replicate] on #second)>} : tensor<4xf32>, tensor<4xf32>

// -----

#mesh = #dist.mesh<[ep = 2]>
#first = #dist.mesh<[ep = 1]>
#second = #dist.mesh<[ep = 1], ranks = [1]>
%x = pd_op.data() {name = "x"} : tensor<4xf32>
// expected-error @below {{the terms of a partial tensor are not defined}}
%0, %1 = dist.moe_sub_mesh_tensors(%x) {op_dist_attr = #dist.op<#mesh, ([partial(sum)]) -> ([replicate] on #first, [replicate] on #second)>} : tensor<4xf32>, tensor<4xf32>
