// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer=kind=sgd --master-weights | filecheck %s
// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer --master-weights=dtype=f16 | filecheck %s --check-prefix F16
// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer="kind=sgd grad-norm=true" --master-weights=dtype=f16 | filecheck %s --check-prefix SKIP

// CHECK: output_name = "w0_fp32_master_0"
// CHECK: %w0_fp32_master_0 = {{.*}} : !f32_16x32_R_S1
// CHECK: %w0 = {{.*}} : !bf16_16x32_R_S1
// CHECK: pd_op.matmul({{.*}}, %w0) {{.*}} : tensor<8x32xbf16>
// CHECK: pd_op.mean{{.*}} : tensor<f32>
// CHECK: %[[G:.*]] = pd_op.cast{{.*}}master_grad_cast = true{{.*}} : tensor<16x32xf32>
// CHECK: pd_op.sgd_(%w0, %learning_rate_0, %[[G]], %w0_fp32_master_0) {multi_precision = true

// F16: pd_op.reshape(%loss_scaling_0
// F16: %{{.*}}, %[[OVERFLOW:.*]] = pd_op.check_finite_and_unscale_
// F16: pd_op.update_loss_scaling_
// F16: pd_op.adamw_(%w0, {{.*}}, %w0_fp32_master_0, %[[OVERFLOW]],

// An overflow shows in the norm, and all weights share one rate that it turns to zero.
// SKIP: pd_op.update_loss_scaling_
// SKIP: %[[INF:.*]] = pd_op.full() {{.*}}value = 0x7ff0000000000000
// SKIP-NEXT: %[[NORM:.*]] = pd_op.where(%{{.*}}, %[[INF]],
// SKIP-NEXT: pir.shadow_output(%[[NORM]]) {{.*}}output_name = "grad_norm"
// SKIP: %[[RATE:.*]] = pd_op.where({{.*}}, %learning_rate_0)
// SKIP-NEXT: pd_op.sgd_(%w0, %[[RATE]],
// SKIP-NEXT: pd_op.sgd_(%w1, %[[RATE]],
