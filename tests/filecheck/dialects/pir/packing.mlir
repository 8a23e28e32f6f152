// RUN: ROUNDTRIP

%labels = pd_op.data() {name = "labels"} : tensor<4x5xi64>
%keys = pd_op.data() {name = "keys"} : tensor<4x1x1x6xi1>
%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%0 = pir.unequal_positions(%labels) {number = -100.0, shape = [4, 5]} : tensor<4x5xi1>
%1 = pir.shifted_positions(%0) {length = 6, start = 1} : tensor<4x6xi1>
%2 = pir.attended_positions(%1, %keys) {causal = true} : tensor<4x6xi1>
%3 = pir.picked_positions(%labels) {shape = [4, 6]} : tensor<4x6xi1>
%4 = pir.live_places(%2) {ranks = 2} : tensor<2x12xi64>
%5 = pir.live_places(%0) {ranks = 2} : tensor<2x10xi64>
%6 = pir.pack(%x, %2, %4) : tensor<2x12x8xf32>
%7 = pir.segments(%2, %4, %keys) : tensor<2x1x2x12xi64>
%8 = pir.repack(%6, %2, %4, %0, %5) {start = 1} : tensor<2x10x8xf32>
%9 = pir.unpack(%8, %0, %5) {zeros = true} : tensor<4x5x8xf32>

// CHECK:      pir.unequal_positions(%labels) {number = -100.0, shape = [4, 5]} : tensor<4x5xi1>
// CHECK-NEXT: pir.shifted_positions(%0) {length = 6, start = 1} : tensor<4x6xi1>
// CHECK-NEXT: pir.attended_positions(%1, %keys) {causal = true} : tensor<4x6xi1>
// CHECK-NEXT: pir.picked_positions(%labels) {shape = [4, 6]} : tensor<4x6xi1>
// CHECK-NEXT: pir.live_places(%2) {ranks = 2} : tensor<2x12xi64>
// CHECK-NEXT: pir.live_places(%0) {ranks = 2} : tensor<2x10xi64>
// CHECK-NEXT: pir.pack(%x, %2, %4) : tensor<2x12x8xf32>
// CHECK-NEXT: pir.segments(%2, %4, %keys) : tensor<2x1x2x12xi64>
// CHECK-NEXT: pir.repack(%6, %2, %4, %0, %5) {start = 1} : tensor<2x10x8xf32>
// CHECK-NEXT: pir.unpack(%8, %0, %5) {zeros = true} : tensor<4x5x8xf32>
