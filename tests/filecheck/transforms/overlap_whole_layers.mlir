// RUN: pir-opt %s --backward --optimizer=kind=sgd -o %t
// RUN: pir-opt --check-each %t --zero="stage=3 keep-last=true" --overlap=whole-layers=true | filecheck %s

#mesh = #dist.mesh<[dp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4x8xf32, #mesh, [shard(0)]>
%a = pir.parameter() {parameter_name = "a"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%b = pir.parameter() {parameter_name = "b"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%c = pir.parameter() {parameter_name = "c"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%d = pir.parameter() {parameter_name = "d"} : !dist.tensor<8x8xf32, #mesh, [replicate]>
%head = pir.parameter() {parameter_name = "head"} : !dist.tensor<8x20xf32, #mesh, [replicate]>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layer_0/up/"} : tensor<4x8xf32>
%1 = pd_op.matmul(%0, %b) {struct_name = "/layer_0/down/"} : tensor<4x8xf32>
%2 = pd_op.matmul(%1, %c) {struct_name = "/layer_1/up/"} : tensor<4x8xf32>
%3 = pd_op.matmul(%2, %d) {struct_name = "/layer_1/down/"} : tensor<4x8xf32>
%4 = pd_op.matmul(%3, %head) {struct_name = "/head/"} : tensor<4x20xf32>
%5 = pd_op.squared_l2_norm(%4) : tensor<1xf32>
pir.shadow_output(%5) {output_name = "loss"}

// A layer takes one collective, and the head's weight travels in the same call as the last layer's.
// CHECK:      pd_op.all_gather({{.*}}a bucket of 2{{.*}}/layer_0/
// CHECK:      pd_op.all_gather(%head) {async_op = true{{.*}}starts_with_next = true
// CHECK:      pd_op.all_gather({{.*}}async_op = true, cause = "a bucket of 2{{.*}}/layer_1/
// CHECK:      pd_op.matmul(%x,
// Those two stay for backward, which gathers the first layer beside the last one's gradients.
// CHECK-NOT:  pd_op.all_gather
// CHECK:      pd_op.matmul_grad({{.*}}/head/
// CHECK:      pd_op.all_gather({{.*}}async_op = true{{.*}}/layer_0/
// CHECK-NOT:  pd_op.all_gather
// CHECK:      pd_op.matmul_grad({{.*}}/layer_1/down/
// CHECK-NOT:  pd_op.all_gather
