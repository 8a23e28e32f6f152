// RUN: ROUNDTRIP
// RUN: xdsl-opt %s | pir-opt | filecheck %s

#mesh = #dist.mesh<[dp = 2, mp = 4]>
#late = #dist.mesh<[dp = 2, mp = 2], ranks = [8, 9, 10, 11]>
!a = !dist.tensor<64x32xf32, #mesh, [shard(0), partial(sum)]>
!b = !dist.tensor<64x32xf32, #late, [replicate, shard(-1)]>
!c = !dist.tensor<64x32xf32, #late, [partial(max), partial(avg)]>

// CHECK:      #mesh = #dist.mesh<[dp = 2, mp = 4]>
// CHECK-NEXT: #mesh1 = #dist.mesh<[dp = 2, mp = 2], ranks = [8, 9, 10, 11]>
// CHECK-NEXT: #mesh2 = #dist.mesh<[world = 8]>
// CHECK-NEXT: !f32_64x32_S0_P = !dist.tensor<64x32xf32, #mesh, [shard(0), partial(sum)]>
// CHECK-NEXT: !f32_64x32_R_S1_mesh1 = !dist.tensor<64x32xf32, #mesh1, [replicate, shard(1)]>
// CHECK-NEXT: !f32_64x32_Pmax_Pavg_mesh1 = !dist.tensor<64x32xf32, #mesh1, [partial(max), partial(avg)]>
// CHECK-NEXT: #op0 = #dist.op<#mesh1, ([replicate, shard(1)]) -> ([replicate, shard(1)]), chunk_id = 1>

// Annotations, in the generic form and the short one.
%x = "pd_op.data"() {name = "x"} : () -> !a
%moved = "dist.reshard"(%x) : (!a) -> !b
%placed = "dist.shard_tensor"(%moved) : (!b) -> !c
%y = pd_op.relu(%moved) {op_dist_attr = #dist.op<#late, ([replicate, shard(1)]) -> ([replicate, shard(1)]), chunk_id = 1>} : !b
"pir.shadow_output"(%moved) {output_name = "y"} : (!b) -> ()

// CHECK:      %x = pd_op.data() {name = "x"} : !f32_64x32_S0_P
// CHECK-NEXT: %0 = dist.reshard(%x) : !f32_64x32_R_S1_mesh1
// CHECK-NEXT: %1 = dist.shard_tensor(%0) : !f32_64x32_Pmax_Pavg_mesh1
// CHECK-NEXT: %2 = pd_op.relu(%0) {op_dist_attr = #op0} : !f32_64x32_R_S1_mesh1
// CHECK-NEXT: pir.shadow_output(%0) {output_name = "y"}

// The steps of a reshard within a mesh.
%reduced = dist.all_reduce(%x) : !dist.tensor<64x32xf32, #mesh, [shard(0), replicate]>
%scattered = dist.reduce_scatter(%x) : !dist.tensor<64x32xf32, #mesh, [shard(0), shard(1)]>
%whole = dist.all_gather(%reduced) : !dist.tensor<64x32xf32, #mesh, [replicate, replicate]>
%rows = dist.slice(%whole) : !dist.tensor<64x32xf32, #mesh, [replicate, shard(0)]>
%columns = dist.all_to_all(%rows) : !dist.tensor<64x32xf32, #mesh, [replicate, shard(1)]>
%terms = dist.to_partial(%whole) : !dist.tensor<64x32xf32, #mesh, [partial(sum), replicate]>

// CHECK-NEXT: %3 = dist.all_reduce(%x) : !f32_64x32_S0_R
// CHECK-NEXT: %4 = dist.reduce_scatter(%x) : !f32_64x32_S0_S1
// CHECK-NEXT: %5 = dist.all_gather(%3) : !f32_64x32_R_R
// CHECK-NEXT: %6 = dist.slice(%5) : !f32_64x32_R_S0
// CHECK-NEXT: %7 = dist.all_to_all(%6) : !f32_64x32_R_S1
// CHECK-NEXT: %8 = dist.to_partial(%5) : !f32_64x32_P_R

// Tiles that swap ranks, go to another mesh, or stay where they are.
%swapped = dist.permute(%y) : !dist.tensor<64x32xf32, #late, [shard(1), replicate]>
%sent = dist.exchange(%rows) : !b
%renamed = dist.relabel(%whole) : !dist.tensor<64x32xf32, #dist.mesh<[world = 8]>, [replicate]>

// CHECK-NEXT: %9 = dist.permute(%2) : !f32_64x32_S1_R_mesh1
// CHECK-NEXT: %10 = dist.exchange(%6) : !f32_64x32_R_S1_mesh1
// CHECK-NEXT: %11 = dist.relabel(%5) : !f32_64x32_R_mesh2
