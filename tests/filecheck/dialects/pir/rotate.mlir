// RUN: ROUNDTRIP

%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%y = pir.rotate(%x) {axis = 1, shift = -1} : tensor<2x4xf32>

// CHECK: pir.rotate(%x) {axis = 1, shift = -1} : tensor<2x4xf32>
