// RUN: OPT --backward --propagate | filecheck %s
// RUN: OPT --backward --dist-to-dense | filecheck %s --check-prefix DENSE

// Each half of the batch is centred on its own mean. The ranks along mp hold equal tiles, and share a copy.
#mesh = #dist.mesh<[dp = 2, mp = 2]>
!rows = !dist.tensor<4x2xf32, #mesh, [shard(0), replicate]>
%w = pir.parameter() {parameter_name = "w"} : !rows
%0 = dist.dtensor_to_local(%w) : tensor<2x2xf32>
%1 = pd_op.softmax(%0) {axis = 0} : tensor<2x2xf32>
%2 = dist.dtensor_from_local(%1) : !rows
%3 = dist.dist_reshape(%2) : !dist.tensor<2x4xf32, #mesh, [shard(1), replicate]>
%4 = pd_op.squared_l2_norm(%3) : tensor<1xf32>
pir.shadow_output(%4) {output_name = "loss"}

// CHECK:      %0, %1 = dist.moe_sub_mesh_tensors(%w)
// CHECK-NEXT: %2 = pd_op.softmax(%0)
// CHECK-NEXT: %3 = pd_op.softmax(%1)
// CHECK-NEXT: dist.moe_global_mesh_tensor(%2, %3)
// DENSE:      ranks = #dist.ranks<[0, 1]>
// DENSE-NOT:  pd_op.{{all_|send|recv}}
// DENSE:      ranks = #dist.ranks<[2, 3]>

// -----

#mesh = #dist.mesh<[dp = 2]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<3xf32, #mesh, [shard(0)]>
// expected-error @below {{is not every rank's tile of}}
%0 = dist.dtensor_to_local(%w) : tensor<2xf32>

// -----

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<2xf32, #mesh, [partial(sum)]>
// expected-error @below {{the terms of a partial tensor are not defined}}
%0 = dist.dtensor_to_local(%x) : tensor<2xf32>

// -----

#mesh = #dist.mesh<[dp = 2]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<2xf32, #mesh, [shard(0)]>
%0 = dist.dtensor_to_local(%w) : tensor<1xf32>
// expected-error @below {{pir.shadow_output cannot take a rank's own tile}}
pir.shadow_output(%0) {output_name = "loss"}

// -----

#mesh = #dist.mesh<[dp = 2]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<2xf32, #mesh, [shard(0)]>
// expected-error @below {{dist.shuffle is unknown, so what each rank holds after it is too}}
%0 = "dist.shuffle"(%w) : (!dist.tensor<2xf32, #mesh, [shard(0)]>) -> tensor<2xf32>
%1 = pd_op.squared_l2_norm(%w) : tensor<1xf32>
pir.shadow_output(%1) {output_name = "loss"}
