// RUN: pir-opt --check-each %s --backward --optimizer=kind=sgd --overlap | filecheck %s
// RUN: pir-opt --check-each %s --backward --optimizer=kind=sgd --zero=stage=3 --overlap | filecheck %s --check-prefix=ZERO
// RUN: pir-opt --check-each %s --backward --optimizer=kind=sgd --zero=stage=3 --overlap=memory=0 | filecheck %s --check-prefix=TIGHT
// RUN: pir-opt %s --backward --optimizer=kind=sgd --overlap --legalize-for-paddle | filecheck %s --check-prefix=PADDLE

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x8xf32, #mesh, [shard(0)]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layer_0/"} : tensor<4x8xf32>
%1 = pd_op.tanh(%0) {struct_name = "/layer_0/"} : tensor<4x8xf32>
%2 = pd_op.matmul(%1, %b) {struct_name = "/layer_1/"} : tensor<4x8xf32>
%3 = pd_op.squared_l2_norm(%2) : tensor<1xf32>
pir.shadow_output(%3) {output_name = "loss"}

// The last layer's gradient is reduced while backward goes on.
// CHECK: pd_op.matmul_grad(%{{[0-9]+}}, %b,
// CHECK-NEXT: %[[STARTED:[0-9]+]] = pd_op.all_reduce({{.*}}async_op = true
// CHECK: pd_op.matmul_grad(%x, %a,
// CHECK: %[[DONE:[0-9]+]] = pir.wait(%[[STARTED]])
// CHECK-NEXT: pd_op.sgd_(%b, %learning_rate_0, %[[DONE]],

// The next layer's weight is gathered during this one.
// ZERO: pd_op.all_gather(%a)
// ZERO-NEXT: %[[STARTED:[0-9]+]] = pd_op.all_gather(%b) {async_op = true
// ZERO-NEXT: pd_op.matmul(%x,
// ZERO-NEXT: pd_op.tanh
// ZERO-NEXT: pir.wait(%[[STARTED]], %b)

// TIGHT: pd_op.tanh
// TIGHT-NEXT: pd_op.all_gather(%b) {cause

// PADDLE-NOT: async_op
// PADDLE: pd_op.all_reduce
// PADDLE-NOT: pir.wait
