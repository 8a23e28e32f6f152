// RUN: pir-opt --load %plugins/plain_passes.py %s --propagate --spell-squares | filecheck %s --check-prefix PLACED
// RUN: pir-opt --load %plugins/plain_passes.py %s --backward --optimizer --pipeline=micro-batches=2 --dist-to-dense --spell-squares --check-each --print-debuginfo | filecheck %s --check-prefix DENSE
// RUN: not pir-opt --load %plugins/plain_passes.py %s --exp-to-constant=valu=2 2>&1 | filecheck %s --check-prefix USAGE

#first = #dist.mesh<[a = 2]>
#second = #dist.mesh<[a = 2], ranks = [2, 3]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #first, [shard(0)]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<4xf32, #first, [replicate]>
%0 = pd_op.multiply(%x, %w) : tensor<4xf32>
%1 = pd_op.square(%0) {op_dist_attr = #dist.op<#second>, struct_name = "/head/"} : tensor<4xf32>
%2 = pd_op.full_int_array() {value = []} : tensor<0xi64>
%3 = pd_op.sum(%1, %2) : tensor<f32>
pir.shadow_output(%3) {output_name = "loss"}

// The new ops and their constants are on the old op's stage, and the last has its type.
// PLACED: [[STAGE:#op[0-9]+]] = #dist.op<#mesh1>
// PLACED: pd_op.full() {op_dist_attr = [[STAGE]], place = "cpu", struct_name = "/head/", value = 2.0}
// PLACED-NEXT: pd_op.scale({{.*}}) {op_dist_attr = [[STAGE]], struct_name = "/head/"} : tensor<4xf32>
// PLACED: pd_op.scale({{.*}}) {op_dist_attr = [[STAGE]], struct_name = "/head/"} : !f32_4_S0_mesh1

// DENSE: pd_op.multiply({{.*}}) {job = "forward", op_role = "forward", struct_name = "/head/"} : tensor<2xf32> loc("{{.*}}plain_pass.mlir":10:1)

// USAGE: --exp-to-constant: {{.*}}valu
