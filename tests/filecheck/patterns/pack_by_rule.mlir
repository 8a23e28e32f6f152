// RUN: pir-opt %s --unpad=ranks=2 --check-each -o %t
// RUN: filecheck %s < %t
// RUN: pir-check --prove %s %t

%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%y = pd_op.matmul(%x, %w) : tensor<4x6x8xf32>
%axis = pd_op.full() {value = 2.0} : tensor<1xi32>
%halves = pd_op.split_with_num(%y, %axis) {num = 2} : !pir.list<[tensor<4x6x4xf32>, tensor<4x6x4xf32>]>
%a, %b = pir.split(%halves) : tensor<4x6x4xf32>, tensor<4x6x4xf32>
%swapped = pir.combine(%b, %a) : !pir.list<[tensor<4x6x4xf32>, tensor<4x6x4xf32>]>
%z = pd_op.concat(%swapped, %axis) : tensor<4x6x8xf32>
%kept = pd_op.where(%mask, %z, %zero) : tensor<4x6x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}

// The members of lists are packed one by one.
// CHECK: pd_op.matmul{{.*}} : tensor<2x12x8xf32>
// CHECK-NOT: pack
// CHECK: pd_op.concat{{.*}} : tensor<2x12x8xf32>
// CHECK-NEXT: pir.unpack

%v = pir.parameter() {parameter_name = "v"} : tensor<8x3xf32>
%0 = pd_op.matmul(%x, %v) : tensor<4x6x3xf32>
%1 = pd_op.softmax(%0) {axis = 1} : tensor<4x6x3xf32>
%2 = pd_op.where(%mask, %1, %zero) : tensor<4x6x3xf32>
pir.shadow_output(%2) {output_name = "mixed"}

// A softmax over the positions reads them all.
// CHECK: pd_op.matmul(%x, %v) : tensor<4x6x3xf32>
// CHECK-NEXT: pd_op.softmax{{.*}} : tensor<4x6x3xf32>
