// RUN: OPT --backward --optimizer="kind=muon" --zero | filecheck %s
// RUN: OPT --backward --optimizer="kind=sgd skip-nonfinite=true grad-norm=true" | filecheck %s --check-prefix SKIP

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x6xf32, #mesh, [shard(0)]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<6x6xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<6x6xf32, #mesh, [replicate]>
%head = pir.parameter() {parameter_name = "head"} : !dist.tensor<6x2xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %a) : tensor<4x6xf32>
%1 = pd_op.matmul(%0, %b) : tensor<4x6xf32>
%2 = pd_op.matmul(%1, %head) : tensor<4x2xf32>
%3 = pd_op.squared_l2_norm(%2) : tensor<1xf32>
pir.shadow_output(%3) {output_name = "loss"}

// Equal matrices are stacked, so that each rank orthogonalizes its share of them whole.
// CHECK-DAG: pir.momentum_direction_(%a,
// CHECK-DAG: pir.momentum_direction_(%b,
// CHECK-DAG: pir.orthogonalize({{.*}}2x6x6
// CHECK-DAG: pd_op.adamw_(%head,

// SKIP-DAG: output_name = "grad_norm"
// SKIP-DAG: pd_op.isfinite
