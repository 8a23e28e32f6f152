// RUN: pir-opt %s --unpad=ranks=2 --check-each -o %t
// RUN: filecheck %s < %t
// RUN: pir-check --prove %s %t

%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%y = pd_op.matmul(%x, %w) : tensor<4x6x8xf32>
%by_row = pd_op.data() {name = "by_row"} : tensor<4x1x8xf32>
%by_position = pir.parameter() {parameter_name = "by_position"} : tensor<6x8xf32>
%bias = pir.parameter() {parameter_name = "bias"} : tensor<8xf32>
%0 = pd_op.add(%y, %by_row) : tensor<4x6x8xf32>
%1 = pd_op.multiply(%0, %by_position) : tensor<4x6x8xf32>
%2 = pd_op.add(%1, %bias) : tensor<4x6x8xf32>
%kept = pd_op.where(%mask, %2, %zero) : tensor<4x6x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// CHECK: pir.pack(%by_row, {{.*}} {axes = [-3, -2]} : tensor<2x12x8xf32>
// CHECK: pir.pack(%by_position, {{.*}} {axes = [-3, -2]} : tensor<2x12x8xf32>
// CHECK: pd_op.add(%{{.*}}, %bias) : tensor<2x12x8xf32>
