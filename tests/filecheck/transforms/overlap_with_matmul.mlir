// RUN: OPT --overlap="chunks=2 node=2" | filecheck %s
// RUN: OPT --overlap="chunks=2 node=1" | filecheck %s --check-prefix ACROSS

#mesh = #dist.mesh<[tp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<3x16x8xf32, #mesh, [shard(1)]>
%up = pir.parameter() {parameter_name = "up"} : !dist.tensor<8x12xf32, #mesh, [shard(1)]>
%down = pir.parameter() {parameter_name = "down"} : !dist.tensor<12x8xf32, #mesh, [shard(0)]>
%whole = dist.reshard(%x) : !dist.tensor<3x16x8xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%whole, %up) : !dist.tensor<3x16x12xf32, #mesh, [shard(2)]>
%1 = pd_op.tanh(%0) : tensor<3x16x12xf32>
%2 = pd_op.matmul(%1, %down) : !dist.tensor<3x16x8xf32, #mesh, [partial(sum)]>
%y = dist.reshard(%2) : !dist.tensor<3x16x8xf32, #mesh, [shard(1)]>
pir.shadow_output(%y) {output_name = "y"}

// Within a node, the collectives and the products stay whole.
// CHECK:     pd_op.all_gather(%x) {{.*}}with_matmul = true} : tensor<6x8x8xf32>
// CHECK-NOT: pir.wait
// CHECK:     pd_op.matmul({{.*}} : tensor<3x16x6xf32>
// CHECK:     pd_op.matmul({{.*}} : tensor<3x16x8xf32>
// CHECK:     pd_op.reduce_scatter({{.*}}with_matmul = true} : tensor<3x8x8xf32>

// Across nodes they are cut into chunks.
// ACROSS-COUNT-2: pd_op.all_gather({{.*}} : tensor<6x4x8xf32>
// ACROSS-COUNT-2: pd_op.reduce_scatter({{.*}} : tensor<3x8x4xf32>
