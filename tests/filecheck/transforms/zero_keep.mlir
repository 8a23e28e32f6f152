// RUN: pir-opt %s --backward --optimizer=kind=hand-over --zero=stage=3 --dist-to-dense | filecheck %s --check-prefixes CHECK,AGAIN
// RUN: pir-opt %s --backward --optimizer=kind=hand-over --zero="stage=3 keep=true" --dist-to-dense | filecheck %s --check-prefixes CHECK,KEEP

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x", stop_gradient = [false]} : !dist.tensor<4x8xbf16, #mesh, [shard(0)]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<8x6xf32, #mesh, [replicate]>
%narrow = pd_op.cast(%w) {dtype = "bfloat16"} : tensor<8x6xbf16>
%y = pd_op.matmul(%x, %narrow) : tensor<4x6xbf16>
%axes = pd_op.full_int_array() {value = [0, 1]} : tensor<2xi64>
%loss = pd_op.mean(%y, %axes) : tensor<bf16>
pir.shadow_output(%loss) {output_name = "loss"}

// The weight travels in the smaller type.
// CHECK: pd_op.cast(%w){{.*}} : tensor<4x6xbf16>
// CHECK: pd_op.all_gather{{.*}} : tensor<8x6xbf16>
// AGAIN: pd_op.all_gather{{.*}} : tensor<8x6xbf16>
// KEEP-NOT: pd_op.all_gather
// CHECK: pd_op.matmul_grad
// CHECK: pir.hand_over_{{.*}} : tensor<4x6xf32>
