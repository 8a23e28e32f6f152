// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer="kind=momentum lr=0.25 clip=1" | filecheck %s
// RUN: pir-opt %examples/mlp.mlir --backward --optimizer="kind=adamw no-decay=w0" | filecheck %s --check-prefix DECAY
// RUN: not pir-opt %examples/mlp.mlir --optimizer 2>&1 | filecheck %s --check-prefix EARLY

// CHECK:     pir.startup
// CHECK:       value = 0.25
// CHECK-NEXT:  output_name = "learning_rate_0"
// CHECK:       output_name = "w0_velocity_0"
// CHECK:     %w0_velocity_0 = pd_op.data() {{.*}} : !f32_16x32_R_S1
// CHECK-NOT: @GRAD
// CHECK:     pd_op.squared_l2_norm
// CHECK:     pd_op.momentum_(%w0, %{{.*}}, %w0_velocity_0, %learning_rate_0, {{.*}}op_role = "optimize"
// EARLY: hint: run --backward first


// DECAY-DAG: pd_op.adamw_(%w0, {{.*}}with_decay = false
// DECAY-DAG: pd_op.adamw_(%w1, {{.*}}with_decay = true
