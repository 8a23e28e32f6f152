// RUN: OPT --backward --optimizer --zero="stage=3 group=2" --gradient-merge --overlap | filecheck %s
// RUN: not pir-opt %s --backward --optimizer --zero=group=3 2>&1 | filecheck %s --check-prefix ODD

#mesh = #dist.mesh<[dp = 4]>
%x = pd_op.data() {name = "x"} : !dist.tensor<16x8xf32, #mesh, [shard(0)]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<8x6xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %w) : tensor<16x6xf32>
%1 = pd_op.squared_l2_norm(%0) : tensor<1xf32>
pir.shadow_output(%1) {output_name = "loss"}

// CHECK: #dist.mesh<[dp_groups = 2, dp = 2]>
// CHECK: pd_op.all_gather(%w) {{.*}}#mesh, [dp]
// CHECK: pd_op.reduce_scatter({{.*}}#mesh, [dp]{{.*}}op_role = "backward"
// CHECK: pd_op.all_reduce({{.*}}#mesh, [dp_groups]{{.*}}op_role = "optimize"{{.*}} : tensor<4x6xf32>
// ODD: error: {{.*}} has no groups of 3 along dp
