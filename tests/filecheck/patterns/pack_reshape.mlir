// RUN: pir-opt %s --unpad=ranks=2 --check-each -o %t
// RUN: filecheck %s < %t
// RUN: pir-check --prove %s %t

%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%y = pd_op.matmul(%x, %w) : tensor<4x6x8xf32>
%flat = pd_op.full_int_array() {value = [24, 2, 4]} : tensor<3xi64>
%0 = pd_op.reshape(%y, %flat) : tensor<24x2x4xf32>
%1 = pd_op.softmax(%0) {axis = -1} : tensor<24x2x4xf32>
%rows = pd_op.full_int_array() {value = [4, 6, 8]} : tensor<3xi64>
%2 = pd_op.reshape(%1, %rows) : tensor<4x6x8xf32>
%kept = pd_op.where(%mask, %2, %zero) : tensor<4x6x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// CHECK: pd_op.matmul{{.*}} : tensor<2x12x8xf32>
// CHECK-NOT: pack
// CHECK: pd_op.reshape{{.*}} : tensor<2x12x8xf32>
// CHECK-NEXT: pir.unpack

%3 = pd_op.tanh(%w) : tensor<8x8xf32>
%4 = pd_op.matmul(%x, %3) : tensor<4x6x8xf32>
%other = pd_op.full_int_array() {value = [6, 4, 8]} : tensor<3xi64>
%5 = pd_op.reshape(%4, %other) : tensor<6x4x8xf32>
%6 = pd_op.transpose(%5) {perm = [1, 0, 2]} : tensor<4x6x8xf32>
%7 = pd_op.where(%mask, %6, %zero) : tensor<4x6x8xf32>
pir.shadow_output(%7) {output_name = "shuffled"}

// This one moves elements to other rows.
// CHECK: pd_op.matmul(%x, %{{.*}}) : tensor<4x6x8xf32>
// CHECK: pd_op.reshape{{.*}} : tensor<6x4x8xf32>
// CHECK-NEXT: pir.pack({{.*}} {axes = [1, 0]}
