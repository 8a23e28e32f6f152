// RUN: pir-opt %s --unpad=ranks=2 --check-each -o %t
// RUN: filecheck %s < %t
// RUN: pir-check --prove %s %t

%x = pd_op.data() {name = "x"} : tensor<4x6x2x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%sin = pd_op.data() {name = "sin"} : tensor<6x8xf32>
%cos = pd_op.data() {name = "cos"} : tensor<6x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%none = pir.null() : none
%q = pd_op.matmul(%x, %w) : tensor<4x6x2x8xf32>
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%q, %none, %none, %sin, %cos) : tensor<4x6x2x8xf32>, none, none
%kept = pd_op.where(%mask, %0, %zero) : tensor<4x6x2x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// CHECK: [[COUNT:%[0-9]+]] = pd_op.arange
// CHECK: [[IDS:%[0-9]+]] = pir.pack([[COUNT]], {{.*}} : tensor<2x12xi64>
// CHECK: pd_op.fused_rotary_position_embedding({{.*}}%sin, %cos, [[IDS]])
