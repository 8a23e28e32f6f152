// RUN: PATTERN=FoldPackOfSlice | filecheck %s

%live = pd_op.data() {name = "live"} : tensor<4x6xi1>
%places = pir.live_places(%live) {ranks = 2} : tensor<2x12xi64>
%later = pd_op.data() {name = "later"} : tensor<4x5xi1>
%others = pir.live_places(%later) {ranks = 2} : tensor<2x10xi64>
%x = pd_op.data() {name = "x"} : tensor<2x12x6xf32>
%padded = pir.unpack(%x, %live, %places) : tensor<4x6x6xf32>
%start = pd_op.full_int_array() {value = [-5]} : tensor<1xi64>
%end = pd_op.full_int_array() {value = [6]} : tensor<1xi64>

%0 = pd_op.slice(%padded, %start, %end) {axes = [1]} : tensor<4x5x6xf32>
%1 = pir.pack(%0, %later, %others) : tensor<2x10x6xf32>
pir.shadow_output(%1) {output_name = "shifted"}
// CHECK: pir.repack(%x, {{.*}}start = 1} : tensor<2x10x6xf32>

%2 = pd_op.slice(%padded, %start, %end) {axes = [2]} : tensor<4x6x5xf32>
%3 = pir.pack(%2, %live, %places) : tensor<2x12x5xf32>
pir.shadow_output(%3) {output_name = "channels"}
// CHECK: axes = [2]
// CHECK-NEXT: pir.pack(

%4 = pd_op.slice(%padded, %start, %end) {axes = [1], stop_gradient = [true]} : tensor<4x5x6xf32>
%5 = pir.pack(%4, %later, %others) : tensor<2x10x6xf32>
pir.shadow_output(%5) {output_name = "detached"}
// CHECK: stop_gradient
// CHECK-NEXT: pir.pack(
