// RUN: pir-opt --check-each %s --backward --overlap | filecheck %s
// RUN: pir-opt %s --overlap=chunks=2 | filecheck %s --check-prefix=CHUNKS

#mesh = #dist.mesh<[ep = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<8x6xf32, #mesh, [shard(0)]>
%up = pir.parameter() {parameter_name = "up"} : !dist.tensor<4x1x6x6xf32, #mesh, [shard(0)]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<6x6xf32, #mesh, [replicate]>
%ids = pd_op.data() {name = "ids"} : !dist.tensor<8xi64, #mesh, [shard(0)]>
%none = pir.null() : none
%shared = pd_op.matmul(%x, %w) : tensor<8x6xf32>
%routed = pir.expert_ffn(%x, %ids, %up, %none) : tensor<8x6xf32>
%y = pd_op.add(%shared, %routed) : tensor<8x6xf32>
%loss = pd_op.squared_l2_norm(%y) : tensor<1xf32>
pir.shadow_output(%loss) {output_name = "loss"}

// The shared product waits until the tokens are under way, and backward finds them at their experts.
// CHECK-NOT: pd_op.matmul(
// CHECK: pir.all_to_all_v(%x, %ids) {{.*}}async_op = true
// CHECK: pd_op.matmul(%x,
// CHECK: pir.expert_ffn([[ROWS:%[0-9]+]],
// CHECK-NOT: pir.all_to_all_v(%x,
// CHECK: pir.expert_ffn_grad([[ROWS]],

// CHUNKS: pir.expert_ffn(
// CHUNKS-NEXT: pir.all_to_all_v({{.*}}async_op = true{{.*}}returns = true{{.*}} : tensor<2x6xf32>
// CHUNKS: pir.expert_ffn(
