// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer=kind=momentum --zero=stage=1 --lower-reshard | filecheck %s --check-prefix ONE
// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer=kind=momentum --zero=stage=2 --lower-reshard | filecheck %s --check-prefix TWO
// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer=kind=momentum --zero=stage=3 --lower-reshard | filecheck %s --check-prefix THREE
// RUN: pir-opt --check-each %s --backward --optimizer=kind=momentum --zero=axis=dp,cp --lower-reshard | filecheck %s --check-prefix AXES
// RUN: pir-opt --check-each %examples/mlp.mlir --backward --optimizer --gradient-merge --propagate --zero=stage=2 --lower-reshard | filecheck %s --check-prefix MERGED
// RUN: not pir-opt %examples/mlp.mlir --backward --optimizer --zero=axis=data 2>&1 | filecheck %s --check-prefix AXIS

// MERGED: %[[SHARDS:.*]] = dist.reduce_scatter
// MERGED-NEXT: pd_op.add_(%w1_GRAD_MERGE, %[[SHARDS]])

// ONE: %w0_velocity_0 = {{.*}} : !f32_16x32_S0_S1
// ONE: %w0 = {{.*}} : !f32_16x32_R_S1
// ONE: dist.reduce_scatter{{.*}}op_role = "optimize"} : !f32_16x32_S0_S1
// ONE: pd_op.momentum_
// ONE: dist.all_gather{{.*}} : !f32_16x32_R_S1

// TWO: dist.reduce_scatter{{.*}}op_role = "backward"} : !f32_16x32_S0_S1

// THREE:     %w1 = {{.*}} : !f32_32x4_S1_S0
// THREE:     dist.all_gather(%w1) {{.*}}op_role = "forward"
// THREE:     dist.all_gather(%w1) {{.*}}op_role = "backward"
// THREE:     pd_op.momentum_(%w0,
// THREE-NOT: dist.all_gather

// AXIS: error: the weights' mesh has no axis 'data'
// AXIS: hint: give axis= one of dp, mp



#mesh = #dist.mesh<[dp = 2, cp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<2x6x8xf32, #mesh, [shard(0), shard(1)]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<8x8xf32, #mesh, [replicate, replicate]>
%0 = pd_op.matmul(%x, %w) : tensor<2x6x8xf32>
%1 = pd_op.squared_l2_norm(%0) : tensor<1xf32>
pir.shadow_output(%1) {output_name = "loss"}

// AXES: %w_velocity_0 = {{.*}} : !f32_8x8_S0_S0
// AXES: dist.reduce_scatter{{.*}} : !f32_8x8_S0_S0
