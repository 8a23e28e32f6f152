// RUN: ROUNDTRIP

// An op without a definition keeps the generic form.
%x = pd_op.data() {name = "x"} : tensor<8x4xbf16>
%y = pd_op.relu(%x) {op_role = "backward"} : tensor<8x4xbf16>
%flag = "pd_op.not_known_here"(%y) {place = #pir.raw<"Place(cpu)">, setting = 7 : i32} : (tensor<8x4xbf16>) -> tensor<1xi1>

// CHECK:      [[y:%[0-9]+]] = pd_op.relu(%x) {op_role = "backward"} : tensor<8x4xbf16>
// CHECK-NEXT: "pd_op.not_known_here"([[y]]) {place = #pir.raw<"Place(cpu)">, setting = 7 : i32} : (tensor<8x4xbf16>) -> tensor<1xi1>
