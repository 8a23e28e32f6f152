// RUN: pir-opt %s --unpad=ranks=2 --check-each -o %t
// RUN: filecheck %s < %t
// RUN: pir-check --prove %s %t

%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%y = pd_op.matmul(%x, %w) : tensor<4x6x8xf32>
%token = pir.parameter() {parameter_name = "token"} : tensor<1x1x8xf32>
%shape = pd_op.full_int_array() {value = [4, 6, 8]} : tensor<3xi64>
%0 = pd_op.expand(%token, %shape) : tensor<4x6x8xf32>
%1 = pd_op.add(%y, %0) : tensor<4x6x8xf32>
%kept = pd_op.where(%mask, %1, %zero) : tensor<4x6x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// CHECK: pd_op.full_int_array() {value = [2, 12, 8]}
// CHECK-NEXT: pd_op.expand{{.*}} : tensor<2x12x8xf32>
