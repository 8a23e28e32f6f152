// RUN: OPT --split-stages="chunks=2 v-shape=true" --backward --optimizer --pipeline="schedule=zero-bubble-v micro-batches=3" --propagate | filecheck %s
// RUN: OPT --split-stages --backward --optimizer --pipeline="schedule=zero-bubble-v micro-batches=3" --propagate | filecheck %s
// RUN: not pir-opt %s --split-stages=chunks=2 --backward --optimizer --pipeline="schedule=zero-bubble-v micro-batches=3" 2>&1 | filecheck %s --check-prefix ROUND

%x = pd_op.data() {name = "x"} : tensor<8x4xf32>
%a = pir.parameter() {parameter_name = "a"} : tensor<4x4xf32>
%b = pir.parameter() {parameter_name = "b"} : tensor<4x4xf32>
%c = pir.parameter() {parameter_name = "c"} : tensor<4x4xf32>
%d = pir.parameter() {parameter_name = "d"} : tensor<4x4xf32>
%0 = pd_op.matmul(%x, %a) : tensor<8x4xf32>
%1 = pd_op.matmul(%0, %b) : tensor<8x4xf32>
%2 = pd_op.matmul(%1, %c) : tensor<8x4xf32>
%3 = pd_op.matmul(%2, %d) : tensor<8x4xf32>
%4 = pd_op.squared_l2_norm(%3) : tensor<1xf32>
pir.shadow_output(%4) {output_name = "loss"}

// The first stage holds the first and the last layer.
// CHECK:     pir.schedule() {{.*}}"forward0:0", "forward0:1", "forward0:2", "forward1:0", "backward1:0", "backward_w1:0"
// CHECK-DAG: parameter_name = "a"{{.*}} : !f32_4x4_R{{$}}
// CHECK-DAG: parameter_name = "c"{{.*}} : !f32_4x4_R_mesh1
// CHECK-DAG: parameter_name = "d"{{.*}} : !f32_4x4_R{{$}}
// ROUND: v-shape
