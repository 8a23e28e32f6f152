// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4x5xi64>
// expected-error @+1 {{has no element for each of [4, 6] positions}}
%0 = pir.unequal_positions(%x) {shape = [4, 6]} : tensor<4x6xi1>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x5xi1>
// expected-error @+1 {{5 positions from 2 do not lie within 6}}
%0 = pir.shifted_positions(%x) {length = 6, start = 2} : tensor<4x6xi1>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x6xi1>
%mask = pd_op.data() {name = "mask"} : tensor<4x1x6x6xi1>
// expected-error @+1 {{mask should have a boolean or an integer for each key}}
%0 = pir.attended_positions(%x, %mask) : tensor<4x6xi1>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x6xi1>
// expected-error @+1 {{3 ranks do not divide}}
%0 = pir.live_places(%x) {ranks = 3} : tensor<3x8xi64>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x5x8xf32>
%live = pd_op.data() {name = "live"} : tensor<4x6xi1>
%places = pir.live_places(%live) {ranks = 2} : tensor<2x12xi64>
// expected-error @+1 {{but live is}}
%0 = pir.pack(%x, %live, %places) : tensor<2x12x8xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x10x8xf32>
%live = pd_op.data() {name = "live"} : tensor<4x6xi1>
%places = pir.live_places(%live) {ranks = 2} : tensor<2x12xi64>
// expected-error @+1 {{but places is}}
%0 = pir.unpack(%x, %live, %places) : tensor<4x6x8xf32>
