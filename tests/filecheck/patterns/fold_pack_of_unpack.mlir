// RUN: PATTERN=FoldPackOfUnpack | filecheck %s

%live = pd_op.data() {name = "live"} : tensor<4x6xi1>
%places = pir.live_places(%live) {ranks = 2} : tensor<2x12xi64>
%fewer = pd_op.data() {name = "fewer"} : tensor<4x6xi1>
%others = pir.live_places(%fewer) {ranks = 2} : tensor<2x12xi64>
%x = pd_op.data() {name = "x"} : tensor<2x12x6xf32>
%padded = pir.unpack(%x, %live, %places) : tensor<4x6x6xf32>

%0 = pir.pack(%padded, %live, %places) : tensor<2x12x6xf32>
pir.shadow_output(%0) {output_name = "same"}
// CHECK: pir.shadow_output(%x) {output_name = "same"}

%1 = pir.pack(%padded, %fewer, %others) : tensor<2x12x6xf32>
pir.shadow_output(%1) {output_name = "other set"}
// CHECK-NEXT: pir.repack(%x, %live, %{{.*}}, %fewer, %{{.*}})

%2 = pir.pack(%padded, %live, %places) {axes = [0, 2]} : tensor<2x6x12xf32>
pir.shadow_output(%2) {output_name = "other axes"}
// CHECK: pir.pack({{.*}} {axes = [0, 2]}

// The other set may have positions that must get a zero.
%zeroed = pir.unpack(%x, %live, %places) {zeros = true} : tensor<4x6x6xf32>
%3 = pir.pack(%zeroed, %fewer, %others) : tensor<2x12x6xf32>
pir.shadow_output(%3) {output_name = "zeros"}
// CHECK: zeros = true
// CHECK-NEXT: pir.pack(
