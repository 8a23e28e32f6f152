// RUN: pir-opt %s --backward | pir-opt --recompute-cheap --check-each | filecheck %s

%x = pd_op.data() {name = "x"} : tensor<4x8xf32>
%up = pir.parameter() {parameter_name = "up"} : tensor<8x6xf32>
%down = pir.parameter() {parameter_name = "down"} : tensor<6x6xf32>
%h = pd_op.matmul(%x, %up) : tensor<4x6xf32>
%g = pd_op.gelu(%h) : tensor<4x6xf32>
%y = pd_op.matmul(%g, %down) : tensor<4x6xf32>
%t = pd_op.tanh(%y) : tensor<4x6xf32>
%axes = pd_op.full_int_array() {value = [0, 1]} : tensor<2xi64>
%loss = pd_op.mean(%t, %axes) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}

// The gradient of gelu reads its operand, but that of tanh does not.
// CHECK: pd_op.gelu(%[[H:[0-9]+]])
// CHECK: pd_op.tanh(
// CHECK-NOT: pd_op.tanh(
// CHECK: %[[AGAIN:.*]] = pd_op.gelu(%[[H]]){{.*}}op_role = "backward"
// CHECK-NEXT: pd_op.matmul_grad(%[[AGAIN]], %down
