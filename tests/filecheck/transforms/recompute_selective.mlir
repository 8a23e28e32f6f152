// RUN: pir-opt --check-each %s --backward --recompute="segments=layer selective=true" | filecheck %s
// RUN: not pir-opt %s --backward --recompute="budget=1GB selective=true" 2>&1 | filecheck %s --check-prefix=BOTH

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%a = pir.parameter() {parameter_name = "a"} : tensor<8x8xf32>
%0 = pd_op.matmul(%x, %a) {struct_name = "/layer/"} : tensor<4x8xf32>
%1 = pd_op.matmul(%0, %0) {struct_name = "/layer/", transpose_y = true} : tensor<4x4xf32>
%2 = pd_op.softmax(%1) {struct_name = "/layer/"} : tensor<4x4xf32>
%3 = pd_op.matmul(%2, %0) {struct_name = "/layer/"} : tensor<4x8xf32>
%4 = pd_op.squared_l2_norm(%3) : tensor<1xf32>
pir.shadow_output(%4) {output_name = "loss"}

// The product with the weight is kept, and the scores are worked out again from it.
// CHECK: %[[KEPT:[0-9]+]] = pd_op.matmul(%x, %a)
// CHECK-NOT: pd_op.matmul(%x, %a)
// CHECK: %[[SCORES:[0-9]+]] = pd_op.matmul(%[[KEPT]], %[[KEPT]]) {bwd_recompute_id
// CHECK-NEXT: pd_op.softmax(%[[SCORES]]) {bwd_recompute_id

// BOTH: a budget decides by itself what to keep
