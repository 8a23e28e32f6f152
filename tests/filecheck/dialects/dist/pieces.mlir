// RUN: ROUNDTRIP

#mesh = #dist.mesh<[ep = 2]>
#first = #dist.mesh<[ep = 1]>
#second = #dist.mesh<[ep = 1], ranks = [1]>
#split = #dist.op<#mesh, ([shard(0)]) -> ([replicate] on #first, [replicate] on #second)>
#join = #dist.op<#mesh, ([replicate] on #first, [replicate] on #second) -> ([shard(1)])>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x2xf32, #mesh, [shard(0)]>
%0, %1 = dist.moe_sub_mesh_tensors(%x) {op_dist_attr = #split} : tensor<2x2xf32>, tensor<2x2xf32>
%2 = dist.moe_global_mesh_tensor(%0, %1) {op_dist_attr = #join} : tensor<2x4xf32>
%3 = dist.dist_reshape(%x) : !dist.tensor<8xf32, #mesh, [shard(0)]>

// CHECK:      #op0 = #dist.op<#mesh, ([shard(0)]) -> ([replicate] on #mesh1, [replicate] on #mesh2)>
// CHECK:      %0, %1 = dist.moe_sub_mesh_tensors(%x) {op_dist_attr = #op0} : tensor<2x2xf32>, tensor<2x2xf32>
// CHECK-NEXT: %2 = dist.moe_global_mesh_tensor(%0, %1) {op_dist_attr = #op1} : tensor<2x4xf32>
// CHECK-NEXT: %3 = dist.dist_reshape(%x) : !f32_8_S0
