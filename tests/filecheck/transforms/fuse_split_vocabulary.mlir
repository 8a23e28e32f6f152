// RUN: OPT --backward --dist-to-dense | filecheck %s

// The ranks agree on each row's normalizer, and no tensor holds the logits.
#mesh = #dist.mesh<[tp = 2]>
%x = pir.parameter() {parameter_name = "x"} : !dist.tensor<4x8xf32, #mesh, [replicate]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<60x8xf32, #mesh, [shard(0)]>
%label = pd_op.data() {name = "label"} : !dist.tensor<4xi64, #mesh, [replicate]>
%none = pir.null() : none
%loss, %s, %a, %b, %c = pir.linear_cross_entropy(%x, %w, %none, %label) {summed = true, transpose_y = true} : tensor<f32>, tensor<4xf32>, none, none, none
pir.shadow_output(%loss) {output_name = "loss"}

// CHECK-NOT: tensor<4x30xf32>
// CHECK: pir.softmax_parts({{.*}}start_index = #dist.offset{{.*}}vocab_size = 60}
// CHECK-NEXT: pd_op.all_reduce({{.*}}reduce_type = 1
// CHECK: pd_op.all_reduce({{.*}} : tensor<4x2xf32>
// CHECK: pir.linear_cross_entropy_grad({{.*}} : tensor<4x8xf32>, tensor<30x8xf32>, none
// CHECK-NOT: tensor<4x30xf32>
