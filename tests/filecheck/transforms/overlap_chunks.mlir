// RUN: OPT --overlap=chunks=2 | filecheck %s
// RUN: OPT --overlap="chunks=4 chunk-size=1MiB" | filecheck %s

#mesh = #dist.mesh<[tp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<16x8xf32, #mesh, [shard(0)]>
%up = pir.parameter() {parameter_name = "up"} : !dist.tensor<8x12xf32, #mesh, [shard(1)]>
%down = pir.parameter() {parameter_name = "down"} : !dist.tensor<12x8xf32, #mesh, [shard(0)]>
%whole = dist.reshard(%x) : !dist.tensor<16x8xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%whole, %up) : !dist.tensor<16x12xf32, #mesh, [shard(1)]>
%1 = pd_op.tanh(%0) : tensor<16x12xf32>
%2 = pd_op.matmul(%1, %down) : !dist.tensor<16x8xf32, #mesh, [partial(sum)]>
%y = dist.reshard(%2) : !dist.tensor<16x8xf32, #mesh, [shard(0)]>
pir.shadow_output(%y) {output_name = "y"}

// The second half of the rows arrives during the first half's product.
// CHECK: pd_op.all_gather({{.*}} : tensor<8x8xf32>
// CHECK: pd_op.all_gather({{.*}}async_op = true{{.*}} : tensor<8x8xf32>
// CHECK: pd_op.matmul({{.*}} : tensor<8x6xf32>
// CHECK: pir.wait
// CHECK: pd_op.matmul({{.*}} : tensor<8x6xf32>
// The first half of the columns leaves during the second half's.
// CHECK: pd_op.matmul({{.*}} : tensor<16x4xf32>
// CHECK: pd_op.reduce_scatter({{.*}}async_op = true
// CHECK: pd_op.matmul({{.*}} : tensor<16x4xf32>
// CHECK: pir.wait
// CHECK: pd_op.reduce_scatter(
