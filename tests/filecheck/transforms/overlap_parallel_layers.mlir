// RUN: pir-opt --check-each %s --backward --optimizer=kind=sgd --overlap | filecheck %s
// RUN: pir-opt --check-each %s --split-stages --backward --optimizer=kind=sgd --pipeline=micro-batches=3 --overlap | filecheck %s --check-prefix=STAGES

#mesh = #dist.mesh<[mp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x8xf32, #mesh, [replicate]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<8x8xf32, #mesh, [shard(1)]>
%0 = pd_op.matmul(%x, %a) : tensor<4x8xf32>
%3 = pd_op.matmul(%0, %b) : tensor<4x8xf32>
%4 = pd_op.squared_l2_norm(%3) : tensor<1xf32>
pir.shadow_output(%4) {output_name = "loss"}

// The input's gradient is reduced while the weight's is computed.
// CHECK: %[[INPUT:[0-9]+]], %{{[0-9]+}} = pd_op.matmul_grad(%{{[0-9]+}}, %b, {{.*}} : tensor<4x8xf32>, none
// CHECK-NEXT: %[[STARTED:[0-9]+]] = pd_op.all_reduce(%[[INPUT]]) {async_op = true
// CHECK-NEXT: pd_op.matmul_grad(%{{[0-9]+}}, %b, {{.*}} : none, tensor<8x4xf32>
// CHECK-NEXT: pir.wait(%[[STARTED]])

// A tensor is sent as soon as it is ready, and waited for in the job that needs it.
// STAGES: jobs = ["forward:0", "send_forward:0", "forward:1", "send_forward:1", "recv_backward:0", "backward:0",
// STAGES: %[[STARTED:[0-9]+]] = pd_op.recv_v2() {async_op = true, {{.*}}job = "recv_backward"
// STAGES: pir.wait(%[[STARTED]]) {job = "backward"
