// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer=kind=sgd --master-weights --gradient-merge=steps=4 --partition | filecheck %s
// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer=kind=sgd --master-weights --gradient-merge=wide=false | filecheck %s --check-prefix NARROW
// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer=kind=sgd --gradient-merge="steps=4 sync-after-accumulate=false" --partition | filecheck %s --check-prefix EACH

// CHECK:      pir.schedule() {avg = true, micro_batches = 4}
// CHECK:      %w0_GRAD_MERGE = {{.*}} : !f32_16x32_P_S1
// CHECK:      %{{.*}}, %[[G:.*]] = pd_op.matmul_grad({{.*}}, %w0, {{.*}} : none, !bf16_16x32_P_S1
// CHECK-NEXT: %[[WIDE:.*]] = pd_op.cast(%[[G]]) {{.*}} : !f32_16x32_P_S1
// CHECK-NEXT: pd_op.add_(%w0_GRAD_MERGE, %[[WIDE]]) {{.*}}op_role = "backward"
// CHECK:      value = 0.25
// CHECK-NEXT: pd_op.scale_(%w0_GRAD_MERGE,
// CHECK-NOT:  pd_op.cast
// CHECK:      %[[SUM:.*]] = dist.reshard(%w0_GRAD_MERGE) {{.*}}op_role = "optimize"} : !f32_16x32_R_S1
// CHECK-NEXT: pd_op.sgd_(%w0, %learning_rate_0, %[[SUM]],
// CHECK:      pd_op.fill_(%w0_GRAD_MERGE,



// EACH:      %w0_GRAD_MERGE = {{.*}} : !f32_16x32_R_S1
// EACH:      pd_op.matmul_grad({{.*}}, %w0,
// EACH-NEXT: dist.reshard({{.*}}op_role = "backward"
// EACH:      pd_op.add_(%w0_GRAD_MERGE,



// NARROW: %w1_GRAD_MERGE = pd_op.data(){{.*}} : tensor<32x4xbf16>
